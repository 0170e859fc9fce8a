"""Tables, plots and the page, all made from an `Analysis`."""
