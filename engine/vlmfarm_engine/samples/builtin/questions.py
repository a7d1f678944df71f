"""The questions that we ask. Most invite a long answer, because the answers are what calibration learns from."""

import random
from collections.abc import Sequence

from vlmfarm_engine.samples.builtin.topics import Topic

_ANY_PICTURE = (
    "Describe everything you can see here, from the foreground to the background.",
    "What is going on in this picture? Explain how you can tell.",
    "Write a paragraph about this image for someone who cannot see it.",
    "Make up a story that begins with this scene.",
    "List the main things in the image and say where each one is.",
    "Which colours, shapes and textures stand out, and what mood do they create?",
    "Where and when might this have been made? Give your reasons.",
    "Can you tell me about this image? Go into as much detail as you can.",
    "What is the main subject?",
    "Imagine that this appears in a magazine. Write the article's opening lines.",
    "What would a curious child ask about this, and how would you answer?",
    "Give a thorough account of the image, including any text in it.",
    "Is anything here unusual or surprising? Explain why or why not.",
    "How many separate objects can you count? Describe them one by one.",
    "Write a short poem inspired by this picture.",
    "Explain step by step how someone could make a picture like this one.",
    "What might have happened just before this, and what could happen next?",
)
_QUESTIONS = {
    "photo": _ANY_PICTURE,
    "document": (
        "Transcribe all of the text on this page.",
        "Summarise this document, and explain who it is meant for.",
        "What kind of document is this? Describe its layout and its contents in detail.",
        "Write a polite email that replies to this document.",
        "List every number and date on the page, and say what each refers to.",
        "Convert this page to Markdown.",
        "What is the heading?",
        "Give the facts on this page as a JSON object.",
        "",
        "Explain the main points of this page in simple words.",
    ),
    "foreign page": (
        "Transcribe this page in its own language.",
        "Translate this page into English.",
        "Which language is this, and what does the page say?",
    ),
    "chart": (
        "Describe this chart in detail and explain what it shows.",
        "Which value is the highest and which is the lowest? Explain how you read them.",
        "Turn the data in this figure into a table.",
        "Write a short report for a manager, based on this chart.",
        "What conclusions can be drawn from this graph, and what does it leave out?",
        "Compare the categories in the chart with one another, step by step.",
        "What is the title of the chart?",
    ),
    "screen": (
        "Describe this screenshot and everything that a user can do on it.",
        "Write step-by-step instructions for using this screen.",
        "Read out all of the text in this interface, from top to bottom.",
        "What is this application for? Explain your reasoning.",
        "How could the design of this screen be improved? Give three suggestions.",
    ),
}
_TEXT = (
    'Someone wrote: "{sentence}" Explain what this means and why it matters.',
    "Write a few paragraphs that begin with this sentence: {sentence}",
    "{sentence} What questions would you ask about this, and why?",
    "Rewrite this for a ten-year-old, and add an example: {sentence}",
)


def picture_question(number: int) -> str:
    """For a picture that we know nothing about."""
    return _ANY_PICTURE[number % len(_ANY_PICTURE)]


def question(kind: str, number: int, seed: str) -> str:
    """Every question of a kind is asked before any is asked again, and the plainest comes first."""
    first, *others = _QUESTIONS[kind]
    turn, index = divmod(number, len(others) + 1)
    random.Random(f"{seed} {kind} {turn}").shuffle(others)
    return [first, *others][index]


def text_question(topics: Sequence[Topic], number: int) -> str:
    sentences = [sentence for row in zip(*(topic.sentences for topic in topics), strict=True) for sentence in row]
    turn, index = divmod(number, len(sentences))
    return _TEXT[(turn + index) % len(_TEXT)].format(sentence=sentences[index])
