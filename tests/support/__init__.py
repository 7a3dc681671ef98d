"""Tools that tests share: the PTX interpreter, mocks, scenarios and guarded memory."""
