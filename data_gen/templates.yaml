# Wordings of the word-picking question. {word} stands for the right option.
# To use your own, copy this file and set data.templates to its path.
topic: English words
wordings:
  - Which option is the word "{word}"?
  - Which choice corresponds to "{word}"?
  - Which of these is "{word}"?
  - Pick the word "{word}".
  - Select the option that reads "{word}".
  - Where is "{word}" in this list?
  - Find the word "{word}" below.
  - Which letter stands beside "{word}"?
