"""K-means as pure functions: gain-shape (section 2.1 of the paper), spherical and Euclidean.

| objective    | a row's score | what it leaves unexplained |
| ------------ | ------------- | -------------------------- |
| "gain-shape" | abs(x.c)      | x.x - (x.c)^2              |
| "spherical"  | cos(x, c)     | 1 - cos(x, c)              |
| "euclidean"  | -(x-c).(x-c)  | (x-c).(x-c)                |
"""

from jfeat.kmeans.assignment import Assignment, assign, top
from jfeat.kmeans.fitting import lloyd
from jfeat.kmeans.objectives import Objective
from jfeat.kmeans.seeding import from_rows, init, plus_plus
from jfeat.kmeans.sums import Statistics, merge
from jfeat.kmeans.updating import Info, statistics, step, update

__all__ = [
    "Assignment",
    "Info",
    "Objective",
    "Statistics",
    "assign",
    "from_rows",
    "init",
    "lloyd",
    "merge",
    "plus_plus",
    "statistics",
    "step",
    "top",
    "update",
]
