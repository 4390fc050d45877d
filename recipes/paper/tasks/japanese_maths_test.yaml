include: japanese_maths.yaml
task: japanese_maths_test
dataset_kwargs: {name: maths_test}
