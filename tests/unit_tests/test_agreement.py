"""Short answers of each kind, which must agree or differ without a model. The cases are model-labelled."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from routing_core import vote
from scripted import no_model

METALS = "Which is it?\nA. iron\nB. copper\nC. tin\nD. zinc"
TEN = METALS + "\nE. lead\nF. gold\nG. silver\nH. nickel\nI. cobalt\nJ. sodium"

SAME = [
    (
        "What is 2 + 3?",
        "5",
        "2 + 3 = 5",
        "The sum of 2 + 3 is **5**.",
        'The answer to "What is 2 + 3?" is 5.',
    ),
    ("What does the ticket cost?", "$19.50", "Answer: 19.5", "19.50 dollars"),
    ("How much was raised?", "They raised $3,200,000.", "3.2 million", "$3.2M", "3 200 000", "3.2e6"),
    ("How many pears?", "Twenty-one.", "There are twenty one pears.", "#### 21", "**21**", "２１"),
    ("How many pears?", "one hundred and five", "105"),
    ("How many pears are left?", "There are no pears left.", "0", "Zero."),
    ("How many cups?", "2½", "2 1/2", "two and a half", r"\boxed{\dfrac{5}{2}}", r"Answer: $2\frac{1}{2}$"),
    ("What is the change?", "−4", "-4.0", "negative four", "The answer is -4"),
    ("What is the balance?", "-$5", "$-5"),
    ("How much is it?", "$10 monthly", "It is $10 a month, billed annually.", "$10"),
    ("How much did it decrease?", "It decreased by $20.", "From the context above, it decreased by $20."),
    ("Solve for y: x = 3, y = 2x.", "x = 3.\nSo y = 6.", "y = 6"),
    ("Will you ship to Canada?", "No.", "No, we only ship within the US."),
    ("Return JSON.", 'Sure! {"a": 1}', '{"a": 1} Hope that helps!', '{"a": 1}'),
    ("List all customers.", "Here it is:\n```sql\nSELECT 1\n```\nIt lists them.", "```sql\nSELECT 1\n```"),
    ("Solve x + y = 5, x - y = 1.", "y = 2\nSo x = 3.", "x = 3 and y = 2"),
    ("How do I list files?", "Run:\n```sh\nls\n```", "```sh\nls\n```\nThat lists them."),
    ("How far is it?", "5 km", "5000 meters", "It is 5 kilometres away."),
    ("How long does it take?", "2 hours and 30 minutes", "150 minutes", "2.5 hours"),
    ("What is the probability?", "25%", "0.25", "1/4"),
    ("What is the mass?", r"\boxed{3 \times 10^{-4}}", "0.0003"),
    ("When does it open?", "9:00 AM", "9 a.m.", "It opens at 9:00 AM."),
    ("What are the roots?", "Answer: 2 and 9", "Answer: 9, 2"),
    (
        "Ann has 4 boxes of 6 eggs. How many eggs has she?",
        "4 * 6 = 24\nSo she has 24 eggs in her 4 boxes.",
        "24",
    ),
    ("How many planets are there?", "There are 8 planets. Pluto was demoted in 2006.", "Eight"),
    ("What is 6 times 7?", "The answer is 41. Wait, no: 6 * 7 = 42.", "The answer is 42 because 6 * 7 = 42."),
    (None, "The answer is 42.", "Answer: 42\n\nI hope that helps.", r"So we get \boxed{42}", "42"),
    (None, "Answer: B", "(B)", 'Action: Answer("B")', "B."),
    (None, "Yes", "yes.", "Yes, it is."),
    (
        METALS,
        "b",
        "B) copper",
        "**B**",
        "Copper.",
        "I would go with option B.",
        "A metal that is red: the answer is B.",
    ),
    (METALS, "The correct option is (C).", "It is tin.", "Not A. The answer is C", r"\boxed{\text{C}}"),
    (METALS, "The answer is A. Actually, the answer is D.", "Let me think.</think>D"),
    ("Pick one: (a) red (b) green (c) blue", "Answer: b", "green"),
    (TEN, "Answer: I", "The answer is I.", "I think the answer is cobalt."),
    ("Is ice denser than water?", "No.", "**No**, it floats.", "It floats. So the answer is no.", "False"),
    ("Simplify it.", "(x+1)^2", r"\boxed{x^2 + 2x + 1}", "Answer: 1 + 2*x + x**2"),
    ("What is sin 45°?", r"\boxed{\frac{\sqrt{2}}{2}}", "1/sqrt(2)"),
    ("What is the area?", r"\boxed{2\pi}", "2π"),
    (
        "Who wrote Emma?",
        "Jane Austen",
        "Emma is by Jane Austen.",
        "It was **Jane Austen**.",
        "Answer: jane austen",
    ),
    ("Which band was it?", "The Beatles", "Beatles!"),
    (
        "Write a function.",
        "```python\ndef f(x):\n    return x+1\n```",
        'def f(x):\n    """Doc."""\n    return (x + 1)  # up',
    ),
    ("Give JSON.", '{"a": [1, {"b": null}]}', 'Here it is: {"a":[1.0,{"b":null}]}'),
    (
        None,
        'Thought: a\nAction: f\nAction Input: {"x": 1, "y": 2}',
        'Thought: b\nAction: f\nAction Input: {"y":2,"x":1}',
    ),
    ("What is the capital of Peru?", "What is the capital of Peru? Lima", "Lima"),
]
DIFFERENT = [
    ("What is 2 + 3?", "2 + 3 is 5.", "2 + 3 is 6.", "2 + 3 = 7"),
    ("How far is it?", "5 km", "5 miles", "5 m", "at least 5 km", "5 km/h or 6 km/h"),
    ("What is the dose?", "5 mg", "5 mcg", "5 g", "0.5 mg"),
    ("How much is it?", "$5", "€5", "5 cents", "5%", "$5 million"),
    ("How much does it pay?", "$20 per hour", "$20 per day"),
    ("How warm is it?", "30°C", "30°F", "-30°C"),
    ("How much did it change?", "It increased by 5.", "It decreased by 5."),
    ("How many are there?", "5", "It is not 5.", "5 or 6", "more than 5"),
    (
        "How many planets are there?",
        "There are 8 planets. Pluto left in 2006.",
        "There are 9 planets. Pluto left in 2006.",
    ),
    ("What is the number?", "12345678901234567890", "12345678901234567891", "1.5", "15", "1,5", "10²", "102"),
    ("Which version?", "3.10.1", "3.1.1", "3.10", "3.1"),
    ("When?", "2024-01-02", "2024-02-01", "9:15 am", "9:15 pm"),
    ("What is the point?", "(1, 2)", "(2, 1)", "[1, 2)"),
    ("Solve it.", r"x = \boxed{1}, y = \boxed{3}", r"x = \boxed{2}, y = \boxed{3}"),
    ("Simplify it.", "2x+1", "2x-1", "2y+1", "x^2", "2^x", "sqrt(x^2)", "x*1", "x < 2", "x > 2", "9^9^9^9"),
    (METALS, "Answer: A", "Answer: A and B", "Answer: B"),
    ("Can I return it?", "Yes, within 30 days.", "Yes, within 60 days.", "No."),
    ("Which language?", "C", "C++", "C#", "👍", "👎"),
    ("Which blood type?", "A+", "A-", "AB"),
    ("Where?", "Virginia", "West Virginia", "Not Virginia"),
    ("When was it?", "Before 1900", "After 1900"),
    ("Is it safe with alcohol?", "It is safe with alcohol.", "It isn't safe with alcohol."),
    (
        "Give JSON.",
        '{"a": true}',
        '{"a": 1}',
        '{"a": "1"}',
        '{"a": [1, 2]}',
        '{"a": [2, 1]}',
        '{"a": 1, "b": null}',
    ),
    ("Write it.", "```sh\nrm -r a\n```", "```sh\nrm -ra\n```", "Never run this:\n```sh\nrm -r a\n```"),
    ("Write it.", "```py\nif a < b: f()\n```", "```py\nif a > b: f()\n```"),
    ("首都是哪里?", "北京", "南京"),
    ("What does this code print?", *(f"```py\nprint(2**3)\n```\nIt prints {n}." for n in (8, 6))),
    ("Which port is it?", *(f'```json\n{{"a": 1}}\n```\nThe answer is {n}.' for n in (80, 443))),
    ("Write the config.", "```yaml\npython: 3.10\n```", "```yaml\npython: 3.1\n```"),
    ("The API speaks JSON.\n\nWhat happens?", *(f"It returns [] with status {n}." for n in (200, 404))),
    ("How much is it?", "It costs $10 monthly.", "It costs $10 annually.", "$10 a week"),
    ("How much is it?", "It costs A$50.", "$50 CAD", "USD 50"),
    ("How much is it?", "It is not, in fact, $5.", "It is $5."),
    ("How much older is one?", "Tom is 3 years older than Ann.", "Ann is 3 years older than Tom."),
    ("What is the range?", "It lies in [0, 1) here.", "It lies in (0, 1] here.", "It lies in [0, 1] here."),
    ("How much is it?", "$10 before tax", "$10 after tax"),
    ("How much is it?", "$10 per annum", "$10 biweekly", "$10 weekly"),
    ("How long is the gap?", "It is 3 days before.", "It is 3 days after."),
    ("How much is it?", "$50 including tax", "$50 plus tax"),
    ("How much can I take?", "Take 400 mg once daily.", "Take 400 mg twice daily."),
    ("How long is delivery?", "It takes 3 business days.", "3 business weeks", "3 calendar days"),
    ("What was the profit in 2020?", "A profit of $3 million.", "A loss of $3 million."),
    ("How many figs and pears are left?", *(f"There are 3 figs and {n} pears left." for n in (4, 9))),
    ("Solve x + y = 5, x - y = 1.", "x = 3\ny = 2", "x = 4\ny = 2"),
    ("Do you remember my room?", "Yes. It is room 4.", "Yes. It is room 9."),
    ("Can you get me the total?", "Yes. It is $4.", "Yes. It is $9."),
    (None, *(f'<think>\nAction: pay\nAction Input: {{"n": {n}}}\n</think>Answer: no' for n in (1, 2))),
    (None, *(f'Action: pay\nAction Input: none\nObservation: {{"n": {n}}}' for n in (1, 2))),
]
NO_VOTE = [
    "I don't know.",
    "I’m not sure, but it may be 42.",
    "I'm sorry, but I can't help with that.",
    "The answer is 7. I am just guessing, though.",
    "The context does not mention this.",
    "There is not enough information to answer.",
    "Answer: unknown",
    "N/A",
    "我不知道。",
    "Je ne sais pas.",
    '{"answer": "I do not know"}',
    "<think>It is 42",
    "<think>It is 42</think>",
    "",
    "...",
    "ha " * 400,
]


@pytest.mark.parametrize("case", SAME, ids=lambda case: case[1][:30])
def test_one_answer_in_several_forms_agrees(case):
    question, *replies = case
    assert vote(replies, question, entailer=no_model).votes == len(replies)


@pytest.mark.parametrize("case", DIFFERENT, ids=lambda case: case[1][:30])
def test_different_answers_never_agree(case):
    question, *replies = case
    assert vote(replies, question, entailer=no_model).votes == 1


@pytest.mark.parametrize("question", [None, "How many?", "Who was it?", METALS, "Is it so?"])
@pytest.mark.parametrize("reply", NO_VOTE, ids=lambda reply: reply[:30])
def test_refusals_and_non_answers_cast_no_vote(reply, question):
    verdict = vote([reply] * 3, question, entailer=no_model)
    assert (verdict.votes, verdict.confidence, verdict.abstained) == (0, 0, True)


@pytest.mark.parametrize(
    "reply",
    ["I'm sorry for your loss.", "The warranty does not cover water.", 'She sang "I do not know why".'],
)
def test_answers_that_sound_like_refusals_vote(reply):
    assert vote([reply] * 3, "What did it say?").votes == 3


@pytest.mark.parametrize(
    "reply", ["A or B", "Answer: A or B", "It is not B.", "Answer: Z", "A good question."]
)
def test_a_hedge_picks_no_option(reply):
    assert vote([reply] * 2, METALS).votes == 0


def test_a_vague_answer_does_not_bridge_two_that_conflict():
    assert vote(["5 km", "5", "5 miles"], "How far?").votes == 2


def test_a_lettered_list_in_retrieved_text_is_not_multiple_choice():
    prompt = "Terms:\na) pay on time\nb) keep it clean\n\nQuestion: Who is the landlord?"
    assert vote(["Ms Ito", "Ms Ito"], prompt).answer == "Ms Ito"


def test_json_gets_a_confidence_for_each_field():
    replies = [json.dumps({"name": "Ann", "age": age}) for age in (30, 30, 31, 32)]
    assert vote(replies).fields == {"name": 1.0, "age": 0.5}


def test_a_named_kind_and_a_function_override_the_guess():
    replies = ["We counted 7 in all", "I make it 7"]
    assert vote(replies, answer="number").answer == "7"
    assert vote(replies, answer=lambda text: [text[-1].isdigit()]).votes == 1
    assert vote(replies, answer=lambda text: None).votes == 0
    assert vote(["1.0", "1"], answer="span").votes == 1


def test_maths_works_off_the_main_thread():
    with ThreadPoolExecutor(4) as pool:
        verdicts = pool.map(lambda n: vote([f"{n}(x+1)", f"{n}x+{n}"]), range(2, 10))
    assert all(verdict.votes == 2 for verdict in verdicts)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.decimals(-(10**9), 10**9, places=2), st.decimals(-(10**9), 10**9, places=2))
def test_numbers_agree_exactly_when_equal(a, b):
    replies = [f"So the total is {a:,}.", rf"\boxed{{{b}}}", f"Answer: {a}"]
    assert vote(replies, "How much is the total?", entailer=no_model).votes == 2 + (a == b)


PIECES = [
    "Answer:",
    r"\boxed{",
    "}",
    "1",
    "0",
    "/",
    ".",
    ",",
    " ",
    "\n",
    "A",
    "x^",
    "$",
    "=",
    "```",
    "{",
    "-",
    "e",
    "(",
]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(
        st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=8).map("".join),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from([None, METALS, "How many?", "Is it?", "Who?"]),
)
def test_any_text_gives_a_consistent_verdict(replies, question):
    verdict = vote(replies, question, entailer=lambda *_: (0.0, 1.0))
    assert verdict.abstained == (2 * round(verdict.agreement * verdict.k) <= verdict.k)
    assert verdict.votes == sum(path.group == 0 for path in verdict.paths)


def test_a_long_reply_is_read_to_its_end():
    rng = random.Random(0)
    working = " ".join(f"Step {n} gives {rng.randrange(999)} parts." for n in range(4000))
    assert vote([f"{working} Answer: {n}" for n in (1, 1, 2)], "How many parts?").votes == 2


@pytest.mark.parametrize(
    ("reply", "votes"), [("Ed now has $ $.", 0), ("****", 0), ("Ed has nothing.", 3), ("A lot.", 3)]
)
def test_repeating_a_question_about_an_amount_is_no_answer(reply, votes):
    assert vote([reply] * 3, "How much money does Ed have now?").votes == votes
