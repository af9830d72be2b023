"""Horovod's API for TensorFlow and Keras."""


def use_tensorflow():
    import numpy as np
    import pytest
    import tensorflow as tf

    import distinit.horovod.tensorflow as hvd

    hvd.init()
    rank = hvd.rank()

    def collectives(own):
        return [
            hvd.allreduce(own),
            hvd.allreduce(own, op=hvd.Max, postscale_factor=2),
            *hvd.grouped_allreduce([own, own[0, 0]], op=hvd.Sum, compression=hvd.Compression.fp16),
            hvd.allgather(own[: rank + 1]),
            hvd.broadcast(own, 1),
            hvd.reducescatter(own, op=hvd.Sum),
            hvd.alltoall(own[:2]),
            *hvd.alltoall(own, [rank, 2]),
        ]

    a, b = parts = [np.arange(6).reshape(3, 2) + 2 * r for r in range(2)]
    expected = [(a + b) // 2, 2 * b, a + b, (a + b)[0, 0], [a[0], b[0], b[1]], b]
    expected += [[(a + b)[:2], (a + b)[2:]][rank], [a[rank], b[rank]]]
    expected += [[b[:1], [*a[:2], *b[1:]]][rank], [[0, 1], [2, 2]][rank]]
    for dtype in (tf.uint8, tf.int32, tf.int64, tf.half, tf.bfloat16, tf.float32, tf.float64):
        own = tf.cast(parts[rank], dtype)
        for results in collectives(own), tf.function(collectives)(own):
            assert {result.dtype for result in results[:-1]} == {dtype}
            for result, values in zip(results, expected, strict=True):
                np.testing.assert_array_equal(tf.cast(result, tf.int64), values)
        np.testing.assert_array_equal(tf.cast(own, tf.int64), parts[rank])

    def gradient_of(operation):
        values = tf.ones(2)
        with tf.GradientTape() as tape:
            tape.watch(values)
            loss = tf.reduce_sum(operation(values)) * (2 * rank + 1)
        return tape.gradient(loss, values)

    for operation, gradient in [
        (hvd.allreduce, [2, 2]),
        (lambda x: hvd.allgather(x[: rank + 1]), [2, 2 * rank]),
        (lambda x: hvd.broadcast(x, 1), [2 * rank] * 2),
        (hvd.alltoall, [1, 3]),
        (hvd.reducescatter, [1, 3]),
    ]:
        for way in gradient_of, tf.function(gradient_of):
            assert way(operation).numpy().tolist() == gradient

    table, weight, unused = (tf.Variable([rank + 1.0] * 2) for _ in range(3))
    hvd.broadcast_variables([table, weight], 1)

    @tf.function
    def gradients():
        with tf.GradientTape() as tape:
            loss = tf.gather(table, [rank]) * weight[0]
        sources = {"table": table, "weight": weight, "unused": unused}
        return hvd.DistributedGradientTape(tape).gradient(loss, sources)

    found = gradients()
    assert found.pop("unused") is None
    assert {name: one.numpy().tolist() for name, one in found.items()} == {
        "table": [1, 1],
        "weight": [2, 0],
    }

    with pytest.raises(hvd.HorovodInternalError, match=r"rank 1: allreduce of float32 \[2\]"):
        hvd.allreduce(tf.ones(rank + 1))
    with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        loss = [table, weight][rank] * 1
    with pytest.raises(hvd.HorovodInternalError, match=r"None at \[0\]"):
        tape.gradient(loss, [table, weight])
    return hvd.allgather_object(hvd.broadcast_object(rank, 1))


def test_collectives_match_a_serial_reference_eagerly_and_in_graphs(job):
    assert job(2, use_tensorflow).results == [[1, 1]] * 2


def fit(is_distributed):
    import keras
    import numpy as np

    import distinit
    import distinit.horovod.tensorflow.keras as hvd

    hvd.init()
    keras.utils.set_random_seed(hvd.rank())
    inputs = np.random.default_rng(hvd.rank()).normal(size=(64, 8)).astype("f")
    model = keras.Sequential(
        [keras.layers.Dense(16, "relu"), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
    )
    optimizer = keras.optimizers.Adam(0.02)
    model.compile(
        hvd.DistributedOptimizer(optimizer) if is_distributed else optimizer,
        "mse",
        jit_compile=True,
    )
    rates = []
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(0.02, warmup_epochs=2),
        hvd.callbacks.LearningRateScheduleCallback(0.02, 0.5, start_epoch=5),
        keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: rates.append(float(optimizer.learning_rate))
        ),
    ]
    history = model.fit(inputs, inputs.sum(1), 16, 6, verbose=0, callbacks=callbacks).history
    np.testing.assert_allclose(
        rates, [*np.linspace(0.01, 0.02, 9)[1:], *[0.02] * 12, *[0.01] * 4], 1e-6
    )

    if hvd.rank() == 0:
        model.save("model.keras")
        assert type(keras.models.load_model("model.keras").optimizer) is keras.optimizers.Adam
    assert hvd.allreduce(hvd.rank() + 0.5) == 1
    loaded = hvd.load_model("model.keras")
    loaded.fit(
        inputs,
        inputs.sum(1),
        16,
        verbose=0,
        callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)],
    )

    weight = keras.Variable(0.0)
    descent = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), backward_passes_per_step=2)
    for gradient, value in (1.0, 0), (2.0, -4):
        descent.apply_gradients([(keras.ops.convert_to_tensor(gradient + hvd.rank()), weight)])
        assert float(weight) == value
    return history["loss"], *(distinit.fingerprint(one.get_weights()) for one in (model, loaded))


def test_keras_trains_one_model_on_two_ranks(job):
    first, second = job(2, fit, True).results
    assert first == second
    assert first[0][-1] < 0.3 * first[0][0]
    first, second = job(2, fit, False).results
    assert first[1] != second[1]
