//! The module's settings.

use polyrail_plugin_api::{Error, MIN_PAYLOAD, Result, Setting, Settings};
use std::{ops::RangeInclusive, time::Duration};

pub const SETTINGS: &[Setting] = &[
    Setting::size(
        "max_payload",
        "2 KiB",
        "The longest payload of one short message, from 512 to 32 KiB. Peers must agree on it.",
    ),
    Setting::integer(
        "credits",
        "16",
        "How many messages each connection's mailbox holds, from 2 to 1024. Peers must agree on it.",
    ),
    Setting::size(
        "fma_limit",
        "4 KiB",
        "The longest put or get that uses FMA, at most 1 MiB. Longer ones use the block transfer engine.",
    ),
    Setting::integer(
        "queue_depth",
        "512",
        "How many transactions a worker may have in flight, from 1 to 65535.",
    ),
    Setting::duration(
        "keepalive",
        "5 s",
        "How often a silent peer is checked for being alive. A peer that is only slow or stopped passes.",
    ),
];

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub max_payload: u16,
    pub credits: u16,
    pub fma_limit: u64,
    pub queue_depth: u16,
    pub keepalive: Duration,
}

impl Options {
    pub fn read(settings: &Settings) -> Result<Self> {
        let within = |name: &str, range: RangeInclusive<u64>| {
            let (value, low, high) = (settings.integer(name), range.start(), range.end());
            range.contains(&value).then_some(value).ok_or_else(|| {
                Error::invalid(format!(
                    "gni.{name} is {value}; set it from {low} to {high}"
                ))
            })
        };
        let keepalive = settings.duration("keepalive");
        if keepalive < Duration::from_millis(1) {
            return Err(Error::invalid("gni.keepalive must be at least 1 ms"));
        }
        Ok(Self {
            max_payload: within("max_payload", MIN_PAYLOAD as u64..=32 << 10)? as u16,
            credits: within("credits", 2..=1024)? as u16,
            fma_limit: within("fma_limit", 0..=1 << 20)?,
            queue_depth: within("queue_depth", 1..=u16::MAX.into())? as u16,
            keepalive,
        })
    }
}
