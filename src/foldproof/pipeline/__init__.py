"""The steps of a training run, their order and the execution of its fits, without Prefect."""
