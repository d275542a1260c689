"""Runs Cinder's API, scheduler and volume service in this one process.

The argument is a directory that holds cinder.conf.
"""

import eventlet

eventlet.monkey_patch()

import sys

from cinder import objects

objects.register_all()

import cinder.common.config  # registers the options
from cinder import coordination, rpc, service
from cinder.compute import nova
from cinder.db import migration
from oslo_config import cfg
from oslo_log import log

cfg.CONF(["--config-file", f"{sys.argv[1]}/cinder.conf"], project="cinder")
log.setup(cfg.CONF, "cinder")

from cinder.tests import fake_driver


def extend_volume(_driver, _volume, size):
    if size == 13:
        raise OSError("the storage fails to grow a volume to this size")


# The first would need a volume group, and the second a real Nova.
fake_driver.FakeLoggingVolumeDriver.extend_volume = extend_volume
nova.API.extend_volume = lambda *_: None

update_stats = fake_driver.FakeLoggingVolumeDriver._update_volume_stats


def offer_multiattach(driver):
    """The LVM driver does, which the fake one stands for."""
    update_stats(driver)
    driver._stats["pools"][0]["multiattach"] = True


fake_driver.FakeLoggingVolumeDriver._update_volume_stats = offer_multiattach

migration.db_sync()
rpc.init(cfg.CONF)
coordination.COORDINATOR.start()
for part in (
    service.Service.create(binary="cinder-scheduler"),
    service.Service.create(binary="cinder-volume", host="test@fake", service_name="fake"),
    service.WSGIService("osapi_volume"),
):
    part.start()
eventlet.event.Event().wait()
