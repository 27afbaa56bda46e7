//! The module's settings.

use polyrail_plugin_api::{Error, Result, Setting, Settings};
use std::{ops::RangeInclusive, time::Duration};

#[rustfmt::skip]
pub const DECLARED: &[Setting] = &[
    Setting::text("gid_index", "auto", "The GID to send from. `auto` takes index 0 on InfiniBand; on Ethernet it takes RoCE v2 before v1, and IPv4 before IPv6."),
    Setting::text("pkey", "auto", "The partition key, such as 0x8001. `auto` takes the port's first one with full membership."),
    Setting::integer("service_level", "0", "The service level, from 0 to 15."),
    Setting::text("traffic_class", "auto", "The traffic class of globally routed packets, from 0 to 255. On RoCE v2 it is the DSCP value times four, and `auto` takes the port's own, else the connection manager's, else 106. Elsewhere `auto` is 0."),
    Setting::bool("global", "false", "Address InfiniBand peers by GID even within one subnet. RoCE always does."),
    Setting::bool("relaxed_ordering", "true", "Let PCIe reorder a device's writes to memory that peers cannot write."),
    Setting::size("inline", "220", "The longest message that is copied into its work request, up to 1024. A device may allow less."),
    Setting::integer("receive_buffers", "4096", "The most buffers that an rc interface grows to in each direction, from 128 to 16384. A ud interface has half as many for receiving."),
    Setting::integer("pairs", "512", "The most queue pairs that a ud interface keeps for its own puts and gets, and as many for its peers'. With 0, ud has only messages."),
    Setting::duration("retry", "500ms", "How long a device waits for an acknowledgement. After seven tries the queue pair is replaced."),
    Setting::duration("keepalive", "2s", "How often quiet peers are checked, about 128 at a time."),
    Setting::duration("timeout", "30s", "How long a peer's machine may be silent, and so the longest outage that a job survives."),
];

/// The checked values of [`DECLARED`].
#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub gid_index: Option<u8>,
    pub pkey: Option<u16>,
    pub service_level: u8,
    pub traffic_class: Option<u8>,
    pub global: bool,
    pub relaxed_ordering: bool,
    pub inline: u32,
    pub receive_buffers: usize,
    pub pairs: usize,
    pub retry: Duration,
    pub keepalive: Duration,
    pub timeout: Duration,
}

impl Options {
    pub fn read(settings: &Settings) -> Result<Self> {
        let number = |name, range| within(name, settings.integer(name), range);
        let optional = |name, range| auto_or_number(name, settings.text(name), range);
        let time = |name, least| {
            let (time, day) = (settings.duration(name), Duration::from_secs(86_400));
            within(name, time, least..=day)
        };
        let keepalive = time("keepalive", Duration::from_millis(10))?;
        Ok(Self {
            gid_index: optional("gid_index", 0..=255)?.map(|index| index as u8),
            pkey: optional("pkey", 1..=0xffff)?.map(|key| key as u16),
            service_level: number("service_level", 0..=15)? as u8,
            traffic_class: optional("traffic_class", 0..=255)?.map(|class| class as u8),
            global: settings.bool("global"),
            relaxed_ordering: settings.bool("relaxed_ordering"),
            inline: number("inline", 0..=1024)? as u32,
            receive_buffers: number("receive_buffers", 128..=16384)? as usize,
            pairs: number("pairs", 0..=65536)? as usize,
            retry: time("retry", Duration::from_micros(8))?,
            keepalive,
            timeout: time("timeout", keepalive)?,
        })
    }

    /// `retry` as verbs take it: the wait is 4.096 µs times two to this power.
    pub fn retry_exponent(&self) -> u8 {
        let units = self.retry.as_nanos().div_ceil(4096);
        units.next_power_of_two().ilog2().min(31) as u8
    }
}

fn within<T>(name: &str, value: T, range: RangeInclusive<T>) -> Result<T>
where
    T: PartialOrd + std::fmt::Debug,
{
    if range.contains(&value) {
        return Ok(value);
    }
    let (least, most) = range.into_inner();
    Err(Error::unavailable(format!(
        "ib.{name} is {value:?}; set it from {least:?} to {most:?}"
    )))
}

fn auto_or_number(name: &str, text: &str, range: RangeInclusive<u64>) -> Result<Option<u64>> {
    let word = text.trim().to_ascii_lowercase();
    let number = match word.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None if word == "auto" => return Ok(None),
        None => word.parse(),
    };
    let number = number.map_err(|_| {
        Error::unavailable(format!(
            "ib.{name} is `{text}`; set it to `auto` or a number, with 0x before a hexadecimal one"
        ))
    })?;
    within(name, number, range).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_key_is_read_as_people_type_it() {
        let read = |text| auto_or_number("pkey", text, 1..=0xffff).map_err(|e| e.to_string());
        assert_eq!(read(" Auto "), Ok(None));
        assert_eq!(read("0X80aB"), Ok(Some(0x80ab)));
        assert_eq!(read("32769"), Ok(Some(0x8001)));
        assert!(read("ffff").unwrap_err().contains("with 0x before"));
        assert!(read("0x10000").unwrap_err().contains("from 1 to 65535"));
    }
}
