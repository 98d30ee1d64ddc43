"""`UpliftModel`: the stages of `uplift run` behind scikit-learn's interface, on rows in memory and without Beam.

| module      | holds                                                                        |
|-------------|------------------------------------------------------------------------------|
| `model`     | the estimator. Start here                                                    |
| `inputs`    | from DataFrames and arrays to a trial's Arrow batches                        |
| `fitting`   | the stages of a fit: check, prepare, train and cross-fit                     |
| `analyzers` | the scaling and the vocabulary, computed without a Beam job                  |
| `runs`      | a fitted model with its results, and the folder that it is saved as          |
| `gain`      | the uplift curves and the metric `gain` of rows in memory                    |
| `selection` | that metric as a `scoring` for scikit-learn                                  |
| `session`   | what surrounds a call: silence, and messages in terms of Python's parameters |
"""
