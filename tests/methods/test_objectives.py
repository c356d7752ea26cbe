"""Compares each method's loss with a NumPy reference implementation of its formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, rel_entr, softmax
from scipy.stats import rankdata

from rankmatch_jax import losses
from rankmatch_jax.methods import METHODS, Step
from rankmatch_jax.methods.distillation import DistillationMethod
from rankmatch_jax.methods.interface import Output
from rankmatch_jax.methods.rankup import align_predictions
from rankmatch_jax.tasks import TASKS

BATCH_SIZE = 6


def mix_rows(x):
    return 0.7 * x + 0.3 * x[::-1]


def make_step(method, seed=0, task_name=None, **overrides):
    task, plan, rng = (
        TASKS[task_name or method.tasks[0]],
        method.plan(),
        np.random.default_rng(seed),
    )
    target_count = 1 if task.is_regression else 4
    outputs = {}
    for name, view in plan.views.items():
        shape = (view.copies, BATCH_SIZE) if view.copies else (BATCH_SIZE,)
        if plan.networks > 1:
            shape = (plan.networks, *shape)
        outputs[name] = Output(
            *(jnp.array(2 * rng.normal(size=(*shape, w))) for w in (target_count, target_count, 5))
        )
    targets = jnp.array(
        rng.dirichlet([1] * 4, BATCH_SIZE) if target_count > 1 else rng.normal(size=(BATCH_SIZE, 1))
    )
    if task.is_categorical:
        is_one = (
            targets == targets.max(-1, keepdims=True) if task.is_distribution else targets > 0.2
        )
        targets = is_one.astype(float)
    state = plan.state and plan.state(targets, BATCH_SIZE)
    step = Step(
        outputs=outputs,
        key=jax.random.key(0),
        targets=targets,
        task=task,
        number=0,
        progress=0.2,
        rows=jnp.arange(BATCH_SIZE),
        state=state,
        mix=mix_rows,
    )
    return step._replace(**overrides)


def compute_total_loss(method, step):
    return sum(t.weight * jnp.mean(t.value) for t in method.objective(step).terms.values())


def get_outputs(step, field="values"):
    return [np.asarray(getattr(output, field)) for output in step.outputs.values()]


def kl(p, logits):
    return rel_entr(p, softmax(logits, -1)).sum(-1)


def mse(a, b):
    return np.mean((a - b) ** 2)


def apply_link(step, outputs):
    if step.task.is_regression:
        return outputs
    return softmax(outputs, -1) if step.task.is_distribution else expit(outputs)


def compute_task_loss(step, targets, outputs):
    targets = np.asarray(targets, float)
    if step.task.is_regression:
        return mse(targets, outputs)
    if step.task.is_distribution:
        return kl(targets, outputs).mean()
    return -np.mean(targets * np.log(expit(outputs)) + (1 - targets) * np.log(expit(-outputs)))


def harden_predictions(step, outputs):
    if not step.task.is_categorical:
        return apply_link(step, outputs)
    return outputs == outputs.max(-1, keepdims=True) if step.task.is_distribution else outputs > 0


def compute_rankmatch_loss(step):
    labeled, weak, strong = get_outputs(step)
    pseudo_label = apply_link(step, weak).mean(0)
    ranking = losses.prr_labeled(step.targets, apply_link(step, labeled), 0.2)
    ranking += losses.prr_unlabeled(pseudo_label, apply_link(step, strong), 0.2)
    return (
        compute_task_loss(step, step.targets, labeled)
        + compute_task_loss(step, pseudo_label, strong)
        + 0.01 * ranking.mean() / (1 if step.task.is_distribution else 4)
    )


def compute_fixmatch_loss(step):
    labeled, weak, strong = get_outputs(step)
    p = apply_link(step, weak)
    if step.task.name == "distribution":
        confident_indices = np.argsort(-np.sum(p * np.log(p), -1))[: BATCH_SIZE // 2]
        consistency = kl(p, strong)[confident_indices].sum() / BATCH_SIZE
    elif step.task.name == "classification":
        consistency = -np.log(softmax(strong, -1)[p >= 0.95]).sum() / BATCH_SIZE
    else:
        signed_logits = np.r_[strong[p >= 0.95], -strong[p <= 0.05]]
        consistency = -np.log(expit(signed_logits)).sum() / p.size
    return compute_task_loss(step, step.targets, labeled) + consistency


def compute_mixmatch_loss(step):
    labeled, unlabeled, weak = get_outputs(step)
    p = apply_link(step, weak).mean(0)
    if step.task.is_categorical:
        total = (p**2).sum(-1, keepdims=True) if step.task.is_distribution else p**2 + (1 - p) ** 2
        p = p**2 / total
    targets, pseudo_labels = np.split(mix_rows(np.vstack([step.targets, p])), 2)
    consistency = mse(pseudo_labels, apply_link(step, unlabeled))
    return compute_task_loss(step, targets, labeled) + 10 * 0.5 * consistency


def compute_gct_loss(step):
    labeled, (a, b) = get_outputs(step)
    agreement = compute_task_loss(step, apply_link(step, a), b) + compute_task_loss(
        step, apply_link(step, b), a
    )
    return sum(compute_task_loss(step, step.targets, x) for x in labeled) + 0.5 * agreement


def compute_mean_teacher_loss(step):
    labeled, student, teacher = get_outputs(step)
    consistency = compute_task_loss(step, apply_link(step, teacher), student)
    return compute_task_loss(step, step.targets, labeled) + 0.1 * 0.5 * consistency


def compute_cps_loss(step):
    labeled, (a, b) = get_outputs(step)
    agreement = sum(
        compute_task_loss(step, harden_predictions(step, x), y) for x, y in ((a, b), (b, a))
    )
    return sum(compute_task_loss(step, step.targets, x) for x in labeled) + agreement


def compute_ucvme_loss(step):
    (mu, mu_u, mu_e), (s, s_u, s_e) = get_outputs(step), get_outputs(step, "extra")
    pseudo_label, log_variance, loss = mu_e.mean((0, 1)), s_e.mean((0, 1)), mse(s[0], s[1])
    for k in range(2):
        loss += np.mean(np.exp(-s.mean(0)) * (mu[k] - step.targets) ** 2 + s.mean(0)) / 2
        loss += (
            10 * np.mean(np.exp(-log_variance) * (mu_u[k] - pseudo_label) ** 2 + log_variance) / 2
        )
        loss += 10 * mse(s_u[k], log_variance)
    return loss


def compute_clss_loss(step):
    (labeled, predictions), (labeled_features, features) = (
        get_outputs(step),
        get_outputs(step, "features"),
    )
    unit_features = features / np.linalg.norm(features, axis=-1, keepdims=True)
    similarity = unit_features @ unit_features.T
    shifted = similarity + 1
    ranks = rankdata(np.linalg.eigh(np.diag(shifted.sum(1)) - shifted)[1][:, 1])

    def compute_rank_loss(matrix):
        expected = rankdata(np.abs(ranks[:, None] - ranks), axis=1) / BATCH_SIZE
        return np.mean((rankdata(-matrix, axis=1) / BATCH_SIZE - expected) ** 2, axis=1).sum()

    unlabeled = 0.05 * compute_rank_loss(similarity) + 0.01 * compute_rank_loss(
        -np.abs(predictions - predictions.T)
    )
    return (
        mse(step.targets, labeled)
        + losses.ordinal_entropy(labeled_features, step.targets)
        + unlabeled
    )


def compute_rankup_loss(step):
    (labeled, weak, _), (h, h_weak, h_strong) = get_outputs(step), get_outputs(step, "extra")
    y, arc = np.asarray(step.targets)[:, 0], 0.0
    for i, j in np.ndindex(BATCH_SIZE, BATCH_SIZE):
        p, pseudo_label, q = (expit(x[j, 0] - x[i, 0]) for x in (h, h_weak, h_strong))
        arc -= np.log(p if y[j] > y[i] else 1 - p)
        if max(pseudo_label, 1 - pseudo_label) > 0.95:
            arc -= np.log(q if pseudo_label > 0.5 else 1 - q)
    aligned = np.sort(y)[weak[:, 0].argsort().argsort()]
    return (
        np.abs(labeled[:, 0] - y).mean()
        + 0.2 * arc / BATCH_SIZE**2
        + 0.5 * mse(aligned, weak[:, 0])
    )


def compute_supervised_loss(step):
    return compute_task_loss(step, step.targets, get_outputs(step)[0])


@pytest.mark.parametrize(
    ("name", "task_name"), [(name, task) for name, cls in METHODS.items() for task in cls.tasks]
)
@pytest.mark.parametrize("seed", range(3))
def test_objective_matches_reference_formula(name, task_name, seed):
    method = METHODS[name]()
    step = make_step(method, seed, task_name)
    expected = float(globals()[f"compute_{name}_loss"](step))
    assert compute_total_loss(method, step) == pytest.approx(expected, rel=2e-4)


@pytest.mark.parametrize("name", ["rankmatch", "mixmatch", "clss"])
def test_distillation_adds_weighted_teacher_loss(name):
    method = METHODS[name]()
    step = make_step(method)
    step = step._replace(guesses=make_step(method, seed=9).targets)
    if not method.plan().mixup:
        step = step._replace(mix=lambda x: x)
    pseudo_labels = np.asarray(step.mix(np.vstack([step.targets, step.guesses])))[BATCH_SIZE:]
    student_outputs = np.asarray(
        step.outputs["strong" if name == "rankmatch" else "unlabeled"].values
    )
    term = (
        mse(pseudo_labels, student_outputs)
        if name == "clss"
        else kl(pseudo_labels, student_outputs).mean()
    )
    assert compute_total_loss(DistillationMethod(method, 3.0), step) - compute_total_loss(
        method, step
    ) == pytest.approx(3 * term, rel=1e-3)


def test_supervised_with_prr_weight_adds_ranking_loss():
    method = METHODS["supervised"](prr_weight=0.5)
    step = make_step(method)
    ranking = losses.prr_labeled(step.targets, softmax(get_outputs(step)[0], -1), 0.2).mean()
    assert compute_total_loss(method, step) == pytest.approx(
        float(compute_supervised_loss(step) + 0.5 * ranking), rel=1e-5
    )


def test_rankmatch_with_unknown_tags_gives_them_no_gradient():
    method = METHODS["rankmatch"](prr_weight=1.0)
    step = make_step(method, task_name="multilabel")
    is_known = np.random.default_rng(0).random(step.targets.shape) < 0.6
    targets = jnp.where(is_known, step.targets, jax.nn.sigmoid(step.outputs["labeled"].values))
    step = step._replace(targets=targets, is_known=is_known)
    compute_gradients = jax.grad(lambda x: compute_total_loss(method, step._replace(outputs=x)))
    gradients = jax.jit(compute_gradients)(step.outputs)["labeled"].values
    np.testing.assert_array_equal(np.abs(gradients) > 1e-6, is_known)


def test_cps_pseudo_labels_have_stop_gradient():
    method = METHODS["cps"]()
    step = make_step(method, task_name="regression")
    gradients = jax.grad(
        lambda outputs: compute_total_loss(method, step._replace(outputs=outputs))
    )(step.outputs)
    a, b = step.outputs["unlabeled"].values
    np.testing.assert_allclose(
        gradients["unlabeled"].values[0], 2 * (a - b) / BATCH_SIZE, rtol=1e-5
    )


@pytest.mark.parametrize(
    "features",
    [
        np.ones((BATCH_SIZE, 5)),
        np.zeros((BATCH_SIZE, 5)),
        np.tile([[1.0], [-1.0]], (3, 5)),
        np.eye(2, 5),
    ],
    ids=["duplicates", "zeros", "negative", "two"],
)
def test_clss_degenerate_features_give_finite_gradients(features):
    method, n = METHODS["clss"](), len(features)
    output = Output(jnp.zeros((n, 1)), jnp.zeros((n, 0)), jnp.array(features))
    step = make_step(method, targets=jnp.ones((n, 1)))

    def compute_loss(outputs):
        updated_step = step._replace(outputs=outputs)
        return compute_total_loss(method, updated_step), method.objective(updated_step).logs

    results = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))(
        {"labeled": output, "unlabeled": output}
    )
    assert results[0][1].keys() == {"eigenvalue_gap", "rank_correlation"}
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(results))


def test_align_predictions_maps_ranks_to_quantiles_and_preserves_nan():
    aligned = align_predictions(jnp.array([5.0, jnp.nan, -1, 2]), jnp.array([10.0, 20, 60]))
    np.testing.assert_allclose(aligned, [60, np.nan, 10, 20])
    np.testing.assert_allclose(
        align_predictions(jnp.array([5.0, -1, 2]), jnp.array([0.0, 100]), 1), [75, 25, 50]
    )
