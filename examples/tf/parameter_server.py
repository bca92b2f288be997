"""Least squares with TensorFlow's ParameterServerStrategy. Start it with parameter_server.toml."""

import tensorflow as tf

cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver()
if cluster.task_type in ("worker", "ps"):  # these only run what the chief sends them
    tf.distribute.Server(cluster.cluster_spec(), cluster.task_type, cluster.task_id, "grpc").join()

strategy = tf.distribute.ParameterServerStrategy(cluster)
with strategy.scope():
    weights = tf.Variable(tf.zeros(2))


@tf.function
def step() -> None:
    x = tf.random.normal((256, 2))
    y = tf.linalg.matvec(x, [2.0, -1.0])
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((tf.linalg.matvec(x, weights) - y) ** 2)
    weights.assign_sub(0.1 * tape.gradient(loss, weights))


scheduler = tf.distribute.coordinator.ClusterCoordinator(strategy)
for _ in range(60):
    scheduler.schedule(step)  # on whichever worker is free
scheduler.join()
print("weights:", weights.numpy().round(2).tolist(), "on", weights.device)
