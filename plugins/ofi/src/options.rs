//! The module's settings.
#![forbid(unsafe_code)]

use polyrail_plugin_api::{Error, Result, Setting, Settings};
use std::time::Duration;

pub const DECLARED: &[Setting] = &[
    Setting::text(
        "provider",
        "auto",
        "The provider of libfabric to use, such as `tcp` or `verbs`. `auto` is efa, cxi or opx where the machine has their hardware, and else none.",
    ),
    Setting::text(
        "socket_device",
        "auto",
        "The network interface of the sockets that make connections and watch peers. `auto` is the fabric device's own, or else that of the default route.",
    ),
    Setting::duration(
        "timeout",
        "15 s",
        "How soon a silent machine or a cut link is reported; at least 3 s. A peer that is only slow or stopped never times out.",
    ),
    Setting::duration(
        "linger",
        "inf",
        "How long closing a worker may wait for live peers to take the last messages sent. A limit can lose them.",
    ),
    Setting::bool(
        "one_sided",
        "true",
        "Whether the provider does puts and gets, which takes a second endpoint for each worker. If not, messages carry them.",
    ),
    Setting::bool(
        "emulated_put",
        "false",
        "Whether a provider that has no put in hardware does puts too. One that it has begun goes on writing even if the memory is released.",
    ),
];

#[derive(Clone, Debug)]
pub struct Options {
    pub provider: Option<String>,
    pub socket_device: Option<String>,
    pub patience: Patience,
    pub linger: Duration,
    pub one_sided: bool,
    pub emulated_put: bool,
}

/// The periods that follow from the `timeout` setting.
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    /// The time between checks.
    pub sweep: Duration,
    /// The silence that means death: short of the timeout, since checks come late.
    pub silence: Duration,
}

impl Patience {
    /// How many checks in a row must find that the fabric has carried nothing.
    pub fn sweeps(self) -> u32 {
        self.silence.div_duration_f64(self.sweep).round() as u32 - 2
    }
}

impl Options {
    pub fn read(settings: &Settings) -> Result<Self> {
        let timeout = settings.duration("timeout");
        if timeout < Duration::from_secs(3) {
            return Err(Error::invalid(format!(
                "ofi.timeout is {timeout:?}; the least is 3 s, as the kernel probes a link once a second"
            )));
        }
        let timeout = timeout.min(Duration::from_secs(86_400));
        let sweep = (timeout / 15).min(Duration::from_secs(1));
        let silence = timeout - 3 * sweep;
        let chosen = |name| {
            let text = settings.text(name).trim();
            (!text.is_empty() && !text.eq_ignore_ascii_case("auto")).then(|| text.to_owned())
        };
        Ok(Self {
            provider: chosen("provider").map(|name| name.to_ascii_lowercase()),
            socket_device: chosen("socket_device"),
            patience: Patience { sweep, silence },
            linger: settings.duration("linger"),
            one_sided: settings.bool("one_sided"),
            emulated_put: settings.bool("emulated_put"),
        })
    }
}
