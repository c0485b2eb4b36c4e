"""Ways to lose messages, and evictions that lose none. Each leaves the daemons running."""

import time
from collections.abc import Callable

from campaign.losses.trial import CAPACITY, Trial

Fault = Callable[[Trial], None]


def _some(trial: Trial) -> int:
    return trial.random.randint(5, CAPACITY // 2)


def _too_many(trial: Trial) -> int:
    return trial.random.randint(CAPACITY + 150, 3 * CAPACITY)


def _either(trial: Trial) -> bool:
    return trial.random.random() < 0.5


def _purge(trial: Trial, **options: int) -> None:
    trial.site.api("STREAM.PURGE.EVENTS", options)


# Losses


def overrun_while_down(trial: Trial) -> None:
    trial.publish(_some(trial))
    with trial.down(killed=_either(trial)):
        trial.publish(_too_many(trial))


def overrun_while_frozen(trial: Trial) -> None:
    with trial.frozen():
        trial.publish(_too_many(trial))


def overrun_while_running(trial: Trial) -> None:
    trial.publish(5 * _too_many(trial))


def overrun_with_one_frozen(trial: Trial) -> None:
    """The frozen worker holds messages that the stream has dropped, and stores them later."""
    with trial.frozen(1):
        trial.publish(_too_many(trial))
        time.sleep(2.5)


def overrun_and_stop(trial: Trial) -> None:
    trial.publish(4 * _too_many(trial))
    with trial.down(killed=_either(trial)):
        pass


def purge_while_down(trial: Trial) -> None:
    with trial.down(killed=_either(trial)):
        trial.publish(_some(trial))
        _purge(trial, keep=trial.random.choice([0, 3]))
        trial.publish(trial.random.choice([0, 20]))


def purge_while_frozen(trial: Trial) -> None:
    with trial.frozen():
        trial.publish(CAPACITY - 50)
        _purge(trial)


def delete_while_down(trial: Trial) -> None:
    with trial.down(killed=_either(trial)):
        for message in trial.random.sample(trial.publish(_some(trial) + 5), 5):
            trial.site.api("STREAM.MSG.DELETE.EVENTS", {"seq": message.sequence})


def overrun_without_consumer(trial: Trial) -> None:
    with trial.down():
        trial.site.api("CONSUMER.DELETE.EVENTS.custody")
        trial.publish(_too_many(trial))


def store_restored(trial: Trial) -> None:
    with trial.down(killed=_either(trial)):
        trial.back_up_store()
    trial.wait_until_stored(trial.publish(_some(trial)))
    with trial.down():
        trial.restore_store()
        trial.publish(trial.random.choice([0, CAPACITY - 20]))


# Restores of the server


def server_restored(trial: Trial) -> None:
    with trial.down():
        trial.back_up_server()
    trial.wait_until_stored(trial.publish(_some(trial)))
    with trial.down(killed=_either(trial)):
        trial.publish(trial.random.choice([0, 30]))
        trial.restore_server()
        trial.publish(trial.random.choice([0, _some(trial), _too_many(trial)]))


def server_restored_while_running(trial: Trial) -> None:
    trial.back_up_server()
    trial.wait_until_stored(trial.publish(_some(trial)))
    with trial.frozen():
        trial.restore_server()
        trial.publish(trial.random.choice([0, _some(trial), _too_many(trial)]))


def stream_loses_its_end(trial: Trial) -> None:
    with trial.down():
        trial.back_up_server()
    trial.wait_until_stored(trial.publish(_some(trial)))
    with trial.down():
        trial.restore_server(keep_consumer=True)
        trial.publish(trial.random.choice([3, CAPACITY - 50]))
    trial.publish(_some(trial))


def stream_recreated(trial: Trial) -> None:
    config = trial.site.api("STREAM.INFO.EVENTS")["config"]
    with trial.down(killed=_either(trial)):
        trial.publish(trial.random.choice([0, 30]))
        trial.site.api("STREAM.DELETE.EVENTS")
        trial.site.api("STREAM.CREATE.EVENTS", config)
        trial.publish(trial.random.choice([0, _some(trial), _too_many(trial)]))


# Evictions while the consumer is caught up


def limit_when_caught_up(trial: Trial) -> None:
    trial.publish_gently(CAPACITY + _some(trial))


def purge_when_caught_up(trial: Trial) -> None:
    trial.publish_gently(_some(trial))
    _purge(trial)


def purge_after_stop(trial: Trial) -> None:
    trial.publish_gently(_some(trial))
    with trial.down():
        _purge(trial)


def purge_after_kill(trial: Trial) -> None:
    trial.publish_gently(_some(trial))
    if trial.shape.is_narrow:
        trial.wait_for_watermark()
    with trial.down(killed=True):
        _purge(trial)


def flood_of_other_subjects(trial: Trial) -> None:
    if not trial.shape.is_narrow:
        return limit_when_caught_up(trial)
    trial.publish_gently(_some(trial))
    for _ in range(4):
        trial.publish(_too_many(trial), share_ours=0)
    return None


def server_restarted(trial: Trial) -> None:
    trial.publish_gently(_some(trial))
    trial.server.stop()
    trial.server.start()
    trial.publish_gently(_some(trial))


LOSSES: list[Fault] = [
    overrun_while_down,
    overrun_while_frozen,
    overrun_while_running,
    overrun_with_one_frozen,
    overrun_and_stop,
    purge_while_down,
    purge_while_frozen,
    delete_while_down,
    overrun_without_consumer,
    store_restored,
]
RESTORES: list[Fault] = [server_restored, server_restored_while_running, stream_loses_its_end, stream_recreated]
HARMLESS: list[Fault] = [
    limit_when_caught_up,
    purge_when_caught_up,
    purge_after_stop,
    purge_after_kill,
    flood_of_other_subjects,
    server_restarted,
]
ALL = {fault.__name__: fault for fault in (*LOSSES, *RESTORES, *HARMLESS)}
