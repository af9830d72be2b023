"""Against real TensorFlow and Keras."""


def train(seed, is_first):
    import sys

    if is_first:
        import tensorflow as tf
    import distinit

    options = {"seed": seed, "deterministic": True, "intra_op_threads": 2, "inter_op_threads": 3}
    dist = distinit.init(**options)
    assert ("tensorflow" in sys.modules) == is_first
    import keras
    import tensorflow as tf

    inputs = tf.random.normal([64, 8])
    model = keras.Sequential(
        [keras.layers.Dense(16, "relu"), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
    )
    model.compile("adam", "mse")
    model.fit(inputs, tf.reduce_sum(inputs, 1), batch_size=16, epochs=2, verbose=0)

    assert distinit.init(**options) is dist
    assert tf.config.threading.get_intra_op_parallelism_threads() == 2
    assert tf.config.threading.get_inter_op_parallelism_threads() == 3
    assert tf.get_logger().level == 30
    try:
        distinit.broadcast(dist, inputs)
    except distinit.Error as error:
        assert "cannot be written" in str(error)
    else:
        raise AssertionError("an immutable tensor was written")
    assert distinit.fingerprint(model.weights) == distinit.fingerprint(model.get_weights())
    return [distinit.fingerprint(inputs), distinit.fingerprint(model.weights)]


def test_one_seed_gives_one_model_and_ranks_get_different_draws(job):
    first, second = job(2, train, 2**33, True).results
    assert first[0] != second[0]
    assert first[1] != second[1]
    assert job(None, train, 2**33, False).results == [first]


def test_a_started_runtime_is_an_error_that_says_what_to_move(job):
    def rank():
        import tensorflow as tf

        import distinit

        tf.constant(1) + 1
        distinit.init(seed=1)

    assert "Move distinit.init() above" in job(None, rank, status=1).err


def test_debug_logs_device_placement(job):
    def rank():
        import distinit

        distinit.init(seed=1, log_level="debug")
        import tensorflow as tf

        tf.constant(1.0) + 1

    outcome = job(None, rank)
    assert "Executing op AddV2 in device" in outcome.out + outcome.err
