"""Varied chat prompts for a real model. A language model wrote the templates and the topics."""

from itertools import product

_TOPICS = (
    "the tides", "baking bread", "electric cars", "the Roman Empire", "vaccines", "chess", "volcanoes", "inflation",
    "jazz", "bees", "learning a language", "black holes", "recycling", "marathon training", "the printing press",
    "coral reefs", "sleep", "bridges", "coffee", "elections",
)  # fmt: skip
_QUESTIONS = (
    "Explain {} to a ten-year-old.",
    "What are three common misconceptions about {}?",
    "Write a short story that involves {}.",
    "I have to give a talk on {} tomorrow. Where should I start?",
    "Write a poem about {}.",
)
_TASKS = (
    "reverses the words of a sentence", "finds the median of a list", "checks whether a number is prime",
    "merges two sorted lists", "counts the words in a file", "parses a date", "flattens a nested list",
    "removes duplicates and keeps the order", "converts Roman numerals", "transposes a matrix",
    "finds the longest common prefix", "validates an email address", "computes a moving average",
    "does a binary search", "groups anagrams",
)  # fmt: skip
_LANGUAGES = ("Python", "JavaScript", "C", "Java")
_PASSAGES = (
    "The town council voted on Tuesday to close the old swimming pool, citing repair costs of two million. Residents "
    "who spoke at the meeting said that the nearest alternative is forty minutes away by bus. A final plan for the "
    "site is due in the spring.",
    "Octopuses have three hearts and blue blood. Two hearts serve the gills, and the third stops while the animal "
    "swims, which is one reason why it prefers to crawl. Most of its neurons lie in its arms.",
    "The release was delayed when testers found that the app lost drafts after a restart. The cause was a cache that "
    "was cleared before it was saved. The team fixed the order, added a test, and shipped two days late.",
    "Maria opened her bakery with one oven and a loan from her aunt. For a year she barely broke even. Then a hotel "
    "ordered two hundred rolls a day, and she now employs nine people.",
    "Glaciers form where more snow falls than melts. The weight presses old snow into ice, which flows slowly "
    "downhill and grinds the rock beneath it. When they retreat they leave wide valleys and ridges of gravel.",
    "The home side trailed by two goals at half time. A substitute scored twice in ten minutes, and the winner came "
    "from a corner in stoppage time. The coach praised the players' patience.",
    "Tenants must give one month's notice in writing. The deposit is returned within thirty days, less the cost of "
    "any damage beyond normal wear. Pets are allowed only with the landlord's consent.",
    "A study followed five thousand adults for ten years. Those who walked half an hour a day had fewer heart "
    "problems, whatever their weight. The authors warn that the study cannot prove a cause.",
)
_SUMMARIES = (
    "Summarize this text.",
    "Give the main points of this text as a list.",
    "Write a headline and a short summary for this text.",
    "Say in your own words what this text is about.",
    "Summarize this text for a busy manager.",
)

PROMPTS = {
    "chat": [question.format(topic) for topic, question in product(_TOPICS, _QUESTIONS)],
    "code": [f"Write a {language} function that {task}." for task, language in product(_TASKS, _LANGUAGES)],
    "summary": [f"{request}\n\n{passage}" for passage, request in product(_PASSAGES, _SUMMARIES)],
}
