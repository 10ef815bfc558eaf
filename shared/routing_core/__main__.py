from routing_core.cli import main

raise SystemExit(main())
