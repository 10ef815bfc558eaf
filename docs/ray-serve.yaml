http_options:
  host: 127.0.0.1 # To listen elsewhere, also set ROUTING_API_KEY on every node.
  port: 8000

applications:
  - name: routing
    import_path: routing_core.serving.ray_serve:build
    args:
      model: ibm-granite/granite-4.0-350m
    deployments:
      - name: routing
        ray_actor_options:
          num_gpus: 1
          num_cpus: 2
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 8
