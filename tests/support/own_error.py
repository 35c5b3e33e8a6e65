"""A user's exception, which both a worker and its caller import."""


class OverBudget(Exception):
    def __init__(self, tenant, *, spent):
        super().__init__(f"{tenant} has spent {spent}")
        self.tenant, self.spent = tenant, spent
