"""The feature-based baselines of the RankMatch paper, by their value of `method`."""

from rankmatch_jax.learners.solvers.bfgs import BFGS
from rankmatch_jax.learners.solvers.df_ldl import DFLDL
from rankmatch_jax.learners.solvers.knn import KNN
from rankmatch_jax.learners.solvers.ldl_lrr import LDLLRR
from rankmatch_jax.learners.solvers.ldl_scl import LDLSCL
from rankmatch_jax.learners.solvers.saldl import SALDL
from rankmatch_jax.learners.solvers.sldlf import SLDLF

SOLVERS: dict[str, type] = {
    "bfgs": BFGS,
    "knn": KNN,
    "saldl": SALDL,
    "sldlf": SLDLF,
    "df_ldl": DFLDL,
    "ldl_lrr": LDLLRR,
    "ldl_scl": LDLSCL,
}
