"""The paper's Table 1: two controls beside the best second-layer simple and complex cells.

    python experiments/table1.py SOURCE... --out RUN --patches FILE.npz [--seed N]

It finishes or reuses the run in RUN, trains the whole-patch control in RUN/whole-patch, and
writes RUN/probes/table1.json and RUN/report.html.
"""

import tyro

import jfeat
from jfeat.cli import Settings, Sources
from jfeat.program import program
from jfeat.report import controls, page, probe, probe_set


def main(
    sources: Sources,
    out: str,
    patches: str,
    mesh: str | None = None,
    report: bool = True,
    config: Settings = jfeat.Config(),
) -> None:
    labelled = probe_set.load(patches)
    result = probe.probe(jfeat.train(sources, config, out=out, mesh=mesh), labelled, mesh=mesh)
    whole = jfeat.train(
        sources, controls.whole_patch_config(config), out=f"{out}/whole-patch", mesh=mesh
    )
    result["controls"] = {
        "Best of K-means on whole patches": probe.probe(
            whole, labelled, layer="simple1", mesh=mesh
        )["layers"]["simple1"]["best"],
        "Supervised linear SVM": probe.describe(controls.svm_responses(labelled), labelled),
    }
    probe.save(out, "table1", result)
    print(probe.summary(result))
    if report:
        print(f"Wrote {page.write_report(out, sources, progress=True)}")


if __name__ == "__main__":
    with program():
        tyro.cli(main)
