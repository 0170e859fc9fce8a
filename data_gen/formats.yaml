# Response formats that a scheme can name. A scheme may also give its own text, with one {letter}.
direct: ({letter})
wordy: It's ({letter})
