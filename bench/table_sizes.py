"""The time and memory of the functions over a table, at a usual size and at ten times its rows."""

from bench.measure import Table, in_fresh_process, seconds

SIZES = 1000, 10_000
SETUP = """rng = np.random.default_rng(0)
values = rng.normal(size=({n}, 10))
values[:, 1:4] += values[:, :1] / 2
table = dict(enumerate(values.T)) | {{"arm": rng.choice(["a", "b"], {n})}}"""
CALLS = {
    "`compare`": 'kd.compare(table, "arm", key=0)',
    "`compare(given=)`": 'kd.compare(table, "arm", given=0, key=0)',
    "`pairwise_dependence`": "kd.pairwise_dependence(table, key=0)",
    "`select_features`": "kd.select_features(table, 0, key=0)",
    "`pc`": "kd.pc(table, key=0)",
    "`Monitor.fit`, and one `check`": "kd.Monitor.fit(table, key=0).check(table)",
    "`change_points`": "kd.change_points(table, key=0)",
    "`lagged_dependence`, two columns at lags ±200": "kd.lagged_dependence(table[0], table[1], key=0, "
    "lags=range(-200, 201))",
}


def first_calls() -> Table:
    yield ["11 columns", *(f"{n:,} rows" for n in SIZES)]
    for name, call in CALLS.items():
        each = [in_fresh_process(f"[once(lambda: {call}), peak_bytes()]", SETUP.format(n=n)) for n in SIZES]
        yield [name, *(f"{seconds(duration)}, {peak / 1e6:.0f} MB" for duration, peak in each)]
