# Response formats that a scheme can name. A scheme may also spell one out in place of a name.
direct: ({letter})
wordy: It's ({letter})
