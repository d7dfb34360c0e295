"""One dense optimizer step beside optax's, through every interface."""

import functools
import gc
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtransforms as gt
from benchmarks import workloads
from benchmarks.timing import Row, Timing, has_torch, time_alternately, timed

RATE, SCAN_LENGTH = 1e-3, 8
# Ours, and optax's with the same formula.
OPTIMIZERS = {
    "Adam": (gt.adam(RATE), optax.adam(RATE)),
    "AdamW": (gt.adamw(RATE), optax.adamw(RATE)),
    "SGD": (gt.sgd(RATE), optax.sgd(RATE)),
    "Momentum": (gt.sgd(RATE, 0.9), optax.sgd(RATE, 0.9)),
    "AdaGrad": (gt.adagrad(RATE, 0.1, eps=0, eps_root=1e-7), optax.adagrad(RATE)),
    "RMSProp": (gt.rmsprop(RATE), optax.rmsprop(RATE, eps_in_sqrt=False)),
    "Sign descent": (gt.sign_sgd(RATE), optax.sign_sgd(RATE)),
    "Lion": (gt.lion(RATE), optax.lion(RATE)),
}
LARGE, SMALL = "few large leaves", "many small leaves"
STORED = "we keep float32 moments and master weights; optax keeps bfloat16 moments"


def list_small_shapes(count):
    """The kernels and biases of a deep, narrow network."""
    widths = np.resize([16, 24, 32, 32, 48, 16, 64], count // 2 + 1).tolist()
    return [shape for m, n in zip(widths, widths[1:]) for shape in ((m, n), (n,))]


def list_shapes(tree, quick):
    if tree == SMALL:
        return list_small_shapes(2 if quick else 100)
    return [(64, 32)] if quick else [(2048, 1024), (1024, 2048), (1536, 1536), (4096, 512)]


def create_problem(shapes, dtype=jnp.float32):
    """Fresh parameters and gradients. The parameters are small enough for bfloat16 to move."""
    rng = np.random.default_rng(0)

    def draw_tree(scale):
        draws = (scale * rng.standard_normal(shape, np.float32) for shape in shapes)
        return {f"leaf{i:03}": jnp.array(x.astype(dtype)) for i, x in enumerate(draws)}

    return draw_tree(0.01), draw_tree(1.0)


def take_step(tx, params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


# Each interface returns a function that takes one more step and returns its result.
def make_in_place_stepper(function, params, state, grads):
    function = jax.jit(function, donate_argnums=(0, 1), keep_unused=True)

    def advance_state():
        nonlocal params, state
        params, state = function(params, state, grads)
        return params

    return advance_state


def make_eager_stepper(tx, params, grads):
    state = tx.init(params)

    def advance_state():
        nonlocal state
        updates, state = tx.update(grads, state, params)
        return updates

    return advance_state


def make_jit_stepper(tx, params, grads):
    return make_in_place_stepper(functools.partial(take_step, tx), params, tx.init(params), grads)


def make_scan_stepper(tx, params, grads):
    def take_steps(params, state, grads):
        def scan_step(carry, scale):  # a gradient that never changed would be squared only once
            scaled = jax.tree.map(lambda g: scale.astype(g.dtype) * g, grads)
            return take_step(tx, *carry, scaled), None

        return jax.lax.scan(scan_step, (params, state), jnp.linspace(1, 2, SCAN_LENGTH))[0]

    return make_in_place_stepper(take_steps, params, tx.init(params), grads)


def make_chain_stepper(tx, params, grads):
    return make_jit_stepper(optax.chain(optax.clip_by_global_norm(1.0), tx), params, grads)


def make_nnx_stepper(tx, params, grads):
    from flax import nnx

    model, grads = (nnx.Dict(jax.tree.map(nnx.Param, tree)) for tree in (params, grads))
    optimizer, grads = nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.state(grads)
    variables = [model[name] for name in params]
    update = nnx.jit(lambda model, opt, grads: opt.update(model, grads), donate_argnums=(0, 1))

    def advance_state():
        update(model, optimizer, grads)
        return [variable.get_value() for variable in variables]

    return advance_state


def make_master_weight_stepper(tx, params, grads):
    def upcast_tree(tree):
        return jax.tree.map(lambda x: x.astype(jnp.float32), tree)

    def take_master_step(params, state, grads):
        master, state = take_step(tx, *state, upcast_tree(grads))
        return jax.tree.map(lambda x, p: x.astype(p.dtype), master, params), (master, state)

    master = upcast_tree(params)
    return make_in_place_stepper(take_master_step, params, (master, tx.init(master)), grads)


def make_fused_torch_stepper(params, grads):
    import torch

    tensors = [torch.tensor(np.asarray(x)) for x in params.values()]
    for tensor, gradient in zip(tensors, grads.values()):
        tensor.grad = torch.tensor(np.asarray(gradient))
    tx = torch.optim.Adam(tensors, RATE, fused=True)

    def advance_state():
        tx.step()
        return tensors

    return advance_state


INTERFACES = {
    "update without jit": make_eager_stepper,
    "jit": make_jit_stepper,
    f"{SCAN_LENGTH} steps in scan": make_scan_stepper,
    "chain with clipping": make_chain_stepper,
    "nnx.Optimizer": make_nnx_stepper,
}


def has_nnx():
    try:
        importlib.import_module("flax.nnx")
    except ImportError:
        return False
    return True


def flatten_to_vector(tree):
    return np.concatenate([np.asarray(x).astype(np.float32) for x in jax.tree.leaves(tree)], None)


def assert_same_movement(ours, theirs, start, dtype=jnp.float32):
    """Compare how far the two sides have moved from `start`."""
    ours, theirs = flatten_to_vector(ours), flatten_to_vector(theirs)
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - start)
    assert error < (1e-3 if dtype == jnp.float32 else 0.1), f"the sides differ by {error:.1%}"


def get_timing_options(options):
    return {"rounds": 1, "at_least": 0} if options.quick else {"rounds": 7, "at_least": 0.08}


def compare_steps(name, interface, tree, dtype, options, peer=None):
    """Time our optimizer through an interface, beside optax's or a `(name, build, note)` peer."""
    shapes, through = list_shapes(tree, options.quick), INTERFACES[interface]
    ours, theirs = (functools.partial(through, tx) for tx in OPTIMIZERS[name])
    peer, theirs, note = peer or ("optax", theirs, STORED if dtype == jnp.bfloat16 else "")
    create_arrays = functools.partial(create_problem, shapes, dtype)
    sides = {"ours": ours(*create_arrays()), peer: theirs(*create_arrays())}
    start = 0 if through is make_eager_stepper else flatten_to_vector(create_arrays()[0])
    assert_same_movement(*(side() for side in sides.values()), start, dtype)
    times = time_alternately(sides, **get_timing_options(options))
    target = None if not peer.startswith("optax") else 3 if through is make_eager_stepper else 1
    return Row("", times["ours"], peer, times[peer], target, note)


def compare_with_copy(options):
    """Adam must read four arrays and write three, which is the traffic of copying 3.5."""
    params, grads = create_problem(list_shapes(LARGE, options.quick))
    host = np.ones(7 * sum(x.size for x in params.values()) // 2, np.float32)
    # XLA copies on one core but negates on all of them.
    negate = make_in_place_stepper(
        lambda _, state, x: (-x, state), jnp.array(host), (), jnp.array(host)
    )
    sides = {
        "ours": make_jit_stepper(OPTIMIZERS["Adam"][0], params, grads),
        "xla": negate,
        "numpy": functools.partial(np.copyto, host.copy(), host),
    }
    times = time_alternately(sides, **get_timing_options(options))
    ours, copy = times["ours"], min(times["xla"], times["numpy"])
    note = f"{copy.seconds / ours.seconds:.0%} of {2 * host.nbytes / copy.seconds / 1e9:.1f} GB/s"
    return Row("", ours, "a copy of as many bytes", copy, None, note)


def compare_with_identity(options):
    """A call costs time for each array, and a master copy is one more for each leaf."""
    shapes, (ours, theirs) = list_shapes(SMALL, options.quick), OPTIMIZERS["Adam"]
    params, grads = create_problem(shapes, jnp.bfloat16)
    sides = {
        "ours": make_jit_stepper(ours, *create_problem(shapes, jnp.bfloat16)),
        "idle": make_in_place_stepper(
            lambda params, state, _: (params, state), params, ours.init(params), grads
        ),
        "optax": make_jit_stepper(theirs, *create_problem(shapes, jnp.bfloat16)),
    }
    times = time_alternately(sides, **get_timing_options(options))
    note = f"optax's whole step takes {times['optax']}"
    return Row("", times["ours"], "a call that returns our arrays", times["idle"], None, note)


def compare_low_precision_step(tree, dtype, options):
    """bfloat16 state, beside our own float32 state, or beside optax where that is 16-bit too."""
    shapes, narrow = list_shapes(tree, options.quick), gt.adam(RATE, state_dtype=jnp.bfloat16)
    wide = dtype == jnp.float32
    peer = OPTIMIZERS["Adam"][0 if wide else 1]
    sides = [make_jit_stepper(tx, *create_problem(shapes, dtype)) for tx in (narrow, peer)]
    times = time_alternately(dict(enumerate(sides)), **get_timing_options(options))
    if wide:
        return Row("", times[0], "our float32 state", times[1], 0.83, "4 bytes against 8")
    return Row("", times[0], "optax", times[1], 1, "4 bytes each")


def compare_low_precision_training(workload, rate, steps, seeds, dtype):
    """The validation loss over paired seeds, and the time to train, with each kind of state."""

    def train_model(tx, key):
        def scan_step(carry, key):
            rows = jax.random.randint(key, (workload.batch_size,), 0, len(workload.train[0]))
            batch = jax.tree.map(lambda x: x[rows], workload.train)
            grads = jax.grad(lambda p: workload.loss(optax.tree.cast(p, jnp.float32), batch))
            return take_step(tx, *carry, grads(carry[0])), None

        start, order = jax.random.split(key)
        params = optax.tree.cast(workload.init(start), dtype)
        step_keys = jax.random.split(order, steps)
        carry, _ = jax.lax.scan(scan_step, (params, tx.init(params)), step_keys)
        return workload.evaluate(optax.tree.cast(carry[0], jnp.float32))

    schedule, keys = gt.warmup_cosine(rate, steps // 20, steps), map(jax.random.key, range(seeds))
    sides = [gt.adamw(schedule, state_dtype=kind) for kind in (jnp.bfloat16, None)]
    programs = [jax.jit(train_model).lower(tx, jax.random.key(0)).compile() for tx in sides]
    runs = [
        [timed(functools.partial(program, tx, key)) for program, tx in zip(programs, sides)]
        for key in keys
    ]
    seconds, losses = np.array(runs, float).T
    narrow, wide = losses.mean(1)
    error = np.std(losses[0] - losses[1], ddof=1) / np.sqrt(seeds) / wide
    note = f"validation loss {narrow:.4g} against {wide:.4g}: {narrow / wide - 1:+.1%} ±{error:.1%}"
    return Row("", Timing.of(seconds[0]), "our float32 state", Timing.of(seconds[1]), 0.83, note)


def compare_compile_times(leaves, options):
    params, grads = create_problem(list_small_shapes(leaves))
    sides = [(tx, tx.init(params), []) for tx in OPTIMIZERS["Adam"]]

    def compile_step(tx, state):
        function = jax.jit(functools.partial(take_step, tx), donate_argnums=(0, 1))
        return function.lower(params, state, grads).compile()

    for _ in range(1 if options.quick else 3):
        results = []
        for tx, state, samples in sides:
            jax.clear_caches()
            gc.collect()  # or each side would pay for the other's garbage
            seconds, compiled = timed(functools.partial(compile_step, tx, state))
            samples.append(seconds)
            results.append(compiled(*jax.tree.map(np.array, (params, state)), grads)[0])
        assert_same_movement(*results, flatten_to_vector(params))
    ours, theirs = (Timing.of(samples) for _, _, samples in sides)
    return Row("", ours, "optax", theirs, 1.5)


def list_cases(options):
    """Each row's name, and the function that measures it."""

    def make_case(name, interface, tree, dtype=jnp.float32, peer=None):
        work = f"{name}, {interface}, {np.dtype(dtype)}, {tree}"
        return work, functools.partial(compare_steps, name, interface, tree, dtype, options, peer)

    adam = OPTIMIZERS["Adam"][1]
    master = (
        "optax with master weights",
        functools.partial(make_master_weight_stepper, adam),
        "both keep three float32 arrays for each bfloat16 one",
    )
    for tree in (LARGE,) if options.quick else (LARGE, SMALL):
        for dtype in (jnp.float32, jnp.bfloat16):
            for interface, through in INTERFACES.items():
                if through is not make_nnx_stepper or has_nnx():
                    yield make_case("Adam", interface, tree, dtype)
        yield make_case("Adam", "jit", tree, jnp.bfloat16, master)
        if has_torch():
            fused = "torch, fused=True", make_fused_torch_stepper, ""
            yield make_case("Adam", "jit", tree, peer=fused)
    yield f"Adam, jit, float32, {LARGE}", functools.partial(compare_with_copy, options)
    yield f"Adam, jit, bfloat16, {SMALL}", functools.partial(compare_with_identity, options)
    for name in list(OPTIMIZERS)[1:]:
        if not options.quick:
            yield make_case(name, "update without jit", SMALL)
            yield make_case(name, "jit", LARGE)
        yield make_case(name, "jit", SMALL)
    for leaves in (4,) if options.quick else (500, 2000):
        work = f"Adam, trace and compile, {leaves} leaves"
        yield work, functools.partial(compare_compile_times, leaves, options)
    yield from list_low_precision_cases(options)


def list_low_precision_cases(options):
    def compare_training(build, rate, steps, seeds, dtype):
        steps, seeds = (20, 2) if options.quick else (steps, seeds)
        return compare_low_precision_training(build(options.data), rate, steps, seeds, dtype)

    tasks = {
        "CFD": (workloads.airfoil_cfd, 1e-2, 20_000, 30),
        "transformer": (workloads.transformer, 1e-2, 1000, 3),
    }
    for dtype in jnp.float32, jnp.bfloat16:
        kind = f"bfloat16 state, {np.dtype(dtype)} weights"
        for tree in (LARGE,) if options.quick else (LARGE, SMALL):
            work = f"Adam, jit, {kind}, {tree}"
            yield work, functools.partial(compare_low_precision_step, tree, dtype, options)
        for name, task in tasks.items() if options.data else ():
            work = f"AdamW, training {name}, {kind}"
            yield work, functools.partial(compare_training, *task, dtype)


def rows(options):
    for work, measure in list_cases(options):
        if options.only in work:
            yield measure()._replace(work=work)
