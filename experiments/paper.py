"""The paper's run: 57M crops, 6,400 filters in 128 groups, then 150,000 cells of 2,048 values.

    python experiments/paper.py SOURCE... --out RUN [--mesh DATAxMODEL] [--patches FILE.npz]

Where it departs from the paper's text, or the text is silent:

- Layer 1's tau is the median nearest-neighbour distance, as footnote 3 says it was chosen.
  The stated 0.3 forms almost no groups.
- Diameters under |a| are measured on filters turned to match the member that they link to.
  Under footnote 2's distance, which is at most 1.41, the stated 1.5 could never bind.
- The nearest candidate joins a group first, so that groups do not depend on the filters' order.
- Layer 1 learns from 1M patches, and whitening from 65,536 crops. The text gives no counts.
- Layer 2's inputs are normalised and whitened like layer 1's; its filters start from data rows,
  and are turned so that their rows respond positively; 1,024 of its groups are kept.
- Each K-means makes 10 passes, skips what its bounds rule out, and reseeds an empty cell
  by splitting another. Flat patches have no weight.
- The epsilons are 10 and 0.1 at layer 1, as in Coates's demonstration code, and 0.1 at layer 2.
"""

from jfeat.config import PAPER

import faces

if __name__ == "__main__":
    faces.run(PAPER, __doc__)
