"""Questions, the tasks and files they come from, and the prompts and tokens they become."""
