"""Least squares with TensorFlow's MultiWorkerMirroredStrategy. Start it with multi_worker.toml."""

import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank = strategy.cluster_resolver.task_id

# Each worker's rows have only one of the two features, so no worker alone could find both weights.
x = tf.one_hot([rank], 2)
y = tf.linalg.matvec(x, [2.0, -1.0])

with strategy.scope():
    weights = tf.Variable(tf.zeros(2), aggregation=tf.VariableAggregation.MEAN)


def step() -> None:
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((tf.linalg.matvec(x, weights) - y) ** 2)
    weights.assign_sub(0.5 * tape.gradient(loss, weights))  # by the mean over the workers


step_on_all = tf.function(lambda: strategy.run(step))
for _ in range(20):
    step_on_all()
print("weights:", weights.numpy().round(2).tolist())
