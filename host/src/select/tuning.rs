//! The settings that the engine reads, in the form it needs.

use crate::Config;
use polyrail_config::Origin;
use polyrail_regcache::Limits;
use polyrail_topology::PathClass;
use std::time::Duration;

/// How a payload that waited for its receiver moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scheme {
    Cheapest,
    Get,
    Put,
    Stream,
}

#[derive(Clone, Debug)]
pub(crate) struct Tuning {
    pub rendezvous_threshold: Option<usize>,
    pub scheme: Scheme,
    /// A copy out of a cold buffer, in bytes each second.
    pub copy_bandwidth: f64,
    pub max_rails: usize,
    pub max_gpu_rails: usize,
    pub max_flows: usize,
    /// The farthest that a NIC may be from a GPU whose memory it moves.
    pub gpu_distance: PathClass,
    pub max_interfaces: usize,
    /// Whether someone chose `max_interfaces`, which then allows no exception.
    pub interfaces_are_limited: bool,
    pub unexpected_budget: u64,
    pub registration_cache: Limits,
    pub device_atomics: bool,
    pub expected_peers: u64,
    pub idle_peers: u64,
    pub connect_timeout: Duration,
    pub yield_after: Duration,
    pub background: bool,
}

impl From<&Config> for Tuning {
    fn from(config: &Config) -> Self {
        let clamp = |number: u64| usize::try_from(number).unwrap_or(usize::MAX);
        Self {
            rendezvous_threshold: config.size("rendezvous.threshold").map(clamp),
            scheme: match config.text("rendezvous.scheme") {
                "get" => Scheme::Get,
                "put" => Scheme::Put,
                "stream" => Scheme::Stream,
                _ => Scheme::Cheapest,
            },
            copy_bandwidth: config.size("costs.copy").unwrap_or(9 << 30).max(1) as f64,
            max_rails: clamp(config.integer("rails.max")),
            max_gpu_rails: match config.integer("rails.max") {
                1 => 1,
                _ => clamp(config.integer("rails.gpu_max")),
            },
            max_flows: match config.integer("rails.max") {
                1 => 1,
                _ => clamp(config.integer("rails.flows")),
            },
            gpu_distance: match config.text("gpu.direct_within") {
                "pix" => PathClass::Pix,
                "phb" => PathClass::Phb,
                "node" => PathClass::Node,
                "sys" => PathClass::Sys,
                "any" => PathClass::Unknown,
                _ => PathClass::Pxb,
            },
            max_interfaces: clamp(config.integer("interfaces.max")),
            interfaces_are_limited: (config.entry("interfaces.max"))
                .is_some_and(|entry| entry.origin != Origin::Default),
            unexpected_budget: config.size("unexpected.budget").unwrap_or(128 << 20),
            registration_cache: Limits {
                bytes: clamp(config.size("registration.cache_bytes").unwrap_or(16 << 30)),
                regions: clamp(config.integer("registration.cache_regions")),
            },
            device_atomics: config.text("atomics.domain") == "device",
            expected_peers: config.integer("peers.expected"),
            idle_peers: config.integer("peers.idle"),
            connect_timeout: config.duration("connect.timeout"),
            background: config.bool("progress.background"),
            yield_after: config.duration("progress.yield_after"),
        }
    }
}
