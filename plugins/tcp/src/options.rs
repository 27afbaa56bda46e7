//! The module's settings.

use crate::liveness::Patience;
use crate::socket;
use polyrail_plugin_api::{Costs, Error, Result, Setting, Settings};
use std::{ops::RangeInclusive, time::Duration};

/// The settings of any module that is built on these sockets.
pub const SETTINGS: &[Setting] = &[
    Setting::text(
        "port_range",
        "any",
        "Ports to listen on, such as `50000-50100`. Each worker needs one per device address.",
    ),
    Setting::text(
        "ip_versions",
        "4,6",
        "The IP versions that workers listen on and offer, the preferred one first.",
    ),
    Setting::duration(
        "timeout",
        "15 s",
        "How soon a cut link is reported; at least 3 s. A peer that is only slow or stopped never times out.",
    ),
    Setting::duration(
        "linger",
        "inf",
        "How long closing a worker may wait for live peers to take the last bytes sent. A limit can lose them.",
    ),
    Setting::text(
        "congestion",
        "auto",
        "Congestion control, such as `cubic`. `auto` is `reno` within a machine and the system's choice between machines.",
    ),
    Setting::size(
        "socket_buffer",
        "0",
        "Size of each socket's send and receive buffers; 0 lets the kernel adjust them.",
    ),
    Setting::bool(
        "bind_device",
        "true",
        "Tie each connection to its network interface. Turn it off where replies come back by another one.",
    ),
    Setting::duration(
        "loopback_latency",
        "6 us",
        "The time of a small message within a machine. `polyrail tune` measures this and the next.",
    ),
    Setting::size(
        "loopback_bandwidth",
        "5 GiB",
        "Bytes each second within a machine.",
    ),
];

pub struct Options {
    /// The name under which users know these settings.
    pub module: &'static str,
    /// `0..=0` leaves the choice to the kernel.
    pub ports: RangeInclusive<u16>,
    /// For each IP version, whether it is IPv4.
    pub versions: Vec<bool>,
    pub patience: Patience,
    pub linger: Duration,
    pub congestion: Option<String>,
    pub socket_buffer: usize,
    pub bind_device: bool,
    pub loopback: Costs,
}

impl Options {
    pub fn read(module: &'static str, settings: &Settings) -> Result<Self> {
        let congestion = settings.text("congestion").trim().to_lowercase();
        let congestion = (!matches!(&*congestion, "" | "auto")).then_some(congestion);
        if let Some(name) = &congestion {
            socket::check_congestion(module, name)?;
        }
        let time = settings.duration("loopback_latency").as_nanos() as u64;
        Ok(Self {
            module,
            // The sender's system call takes about a third.
            loopback: Costs {
                latency_ns: time - time / 3,
                overhead_ns: time / 3,
                bandwidth: settings.size("loopback_bandwidth") as u64,
                poll_ns: 200,
                peer_latency_ps: 0,
            },
            ports: port_range(module, settings.text("port_range"))?,
            versions: versions(module, settings.text("ip_versions"))?,
            patience: Patience::new(module, settings.duration("timeout"))?,
            linger: settings.duration("linger"),
            congestion,
            socket_buffer: settings.size("socket_buffer").min(i32::MAX as usize),
            bind_device: settings.bool("bind_device"),
        })
    }
}

fn versions(module: &str, text: &str) -> Result<Vec<bool>> {
    let lower = text.to_lowercase();
    let words = lower.split([',', ' ']).filter(|word| !word.is_empty());
    let mut words = Vec::from_iter(words.map(|word| word.trim_start_matches("ipv")));
    words.dedup();
    if words.is_empty() || !words.iter().all(|word| ["4", "6"].contains(word)) {
        return Err(Error::invalid(format!(
            "{module}.ip_versions is {text:?}; expected 4, 6, or both with a comma between them"
        )));
    }
    Ok(words.iter().take(2).map(|word| *word == "4").collect())
}

fn port_range(module: &str, text: &str) -> Result<RangeInclusive<u16>> {
    if matches!(&*text.trim().to_lowercase(), "" | "any" | "0") {
        return Ok(0..=0);
    }
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err(Error::invalid(format!(
            "{module}.port_range is {text:?}; expected `any`, or ports from 1 to 65535 with the lower first, such as 50000-50100"
        ))),
    }
}

#[cfg(test)]
mod tests {

    #[test]
    fn port_ranges_are_read_as_people_type_them() {
        let port_range = |text| super::port_range("tcp", text);
        assert_eq!(port_range(" Any").unwrap(), 0..=0);
        assert_eq!(port_range("7000").unwrap(), 7000..=7000);
        assert_eq!(port_range("7000 - 7010 ").unwrap(), 7000..=7010);
        assert_eq!(port_range("7000:7010").unwrap(), 7000..=7010);
        for bad in ["9-3", "0-5", "1-65536", "http", "5-", "1-2-3"] {
            assert!(port_range(bad).unwrap_err().message().contains(bad));
        }
    }
}
