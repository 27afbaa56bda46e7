//! Telling a cut link from a slow peer.
//!
//! A peer's kernel answers whether or not its process runs, so a link is dead when no segment at
//! all comes back. `TCP_USER_TIMEOUT` asks instead that data be *taken*, which a stopped peer with
//! a full socket never does.

use crate::sys::{self, TcpInfo};
use polyrail_plugin_api::{Error, Result};
use rustix::net::sockopt;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

const SECOND: Duration = Duration::from_secs(1);
/// Whatever its settings, every peer probes a connection that has been quiet for this long.
const LONGEST_IDLE: Duration = Duration::from_secs(5);
/// Two of a peer's probes are overdue after this.
const PROBES_OVERDUE: Duration = Duration::from_secs(12);

/// The periods that follow from the `timeout` setting.
#[derive(Clone, Copy)]
pub struct Patience {
    timeout: Duration,
    /// The time between checks.
    pub tick: Duration,
    /// The silence that means death: short of the timeout, since checks come late.
    pub silence: Duration,
}

impl Patience {
    pub fn new(module: &str, timeout: Duration) -> Result<Self> {
        if timeout < 3 * SECOND {
            return Err(Error::invalid(format!(
                "{module}.timeout is {timeout:?}; the least is 3 s, as the kernel probes a link once a second"
            )));
        }
        let tick = (timeout / 15).min(SECOND);
        let silence = timeout - 3 * tick;
        Ok(Self {
            timeout,
            tick,
            silence,
        })
    }

    /// Has the kernel keep asking the peer's machine for an answer.
    pub fn apply(self, socket: BorrowedFd) -> rustix::io::Result<()> {
        // With this many probes, the kernel gives up no sooner than `Watch` does.
        const PROBES: u32 = 127;
        let whole = |time: Duration, most| Duration::from_secs(time.as_secs().clamp(1, most));
        let idle = whole(self.timeout / 3, LONGEST_IDLE.as_secs());
        let interval = whole(self.timeout / PROBES + SECOND, i16::MAX as u64);
        let probes = (self.timeout.as_secs() / interval.as_secs()).min(PROBES.into());
        sockopt::set_tcp_keepidle(socket, idle)?;
        sockopt::set_tcp_keepintvl(socket, interval)?;
        sockopt::set_tcp_keepcnt(socket, probes as u32)?;
        // Older kernels lack the option, and `Watch` then relies on the peer's probes.
        let longest_wait = (whole(self.timeout / 5, 120).as_millis() as i32).to_ne_bytes();
        let _ = sys::set_option(socket, libc::SOL_TCP, sys::TCP_RTO_MAX_MS, &longest_wait);
        sockopt::set_socket_keepalive(socket, true)
    }
}

/// When one connection was last heard from.
pub struct Watch {
    segments: u32,
    heard: Instant,
    quiet_ticks: u32,
}

impl Watch {
    pub fn new() -> Self {
        Self {
            segments: 0,
            heard: Instant::now(),
            quiet_ticks: 0,
        }
    }

    /// To be called at each tick.
    pub fn is_cut(&mut self, socket: BorrowedFd, now: Instant, patience: Patience) -> bool {
        sys::tcp_info(socket).is_ok_and(|info| self.judge(info, now, patience))
    }

    fn judge(&mut self, info: TcpInfo, now: Instant, patience: Patience) -> bool {
        if info.segments_received != self.segments {
            (self.segments, self.heard, self.quiet_ticks) = (info.segments_received, now, 0);
            return false;
        }
        self.quiet_ticks = self.quiet_ticks.saturating_add(1);
        let ignored = info.unanswered >= 2 && now - self.heard >= patience.silence;
        // Probes of a full socket may be minutes apart, but the peer's own keep coming as long as
        // we read from it. Ticks are counted, not time, since they pass only while we do.
        let unprobed = info.unsent_bytes > 0
            && patience.tick * self.quiet_ticks >= patience.silence.max(PROBES_OVERDUE);
        ignored || unprobed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which the default settings give up, with a check every `step` seconds.
    fn death(step: usize, info: impl Fn(u32) -> (u32, u8, u32)) -> Option<u32> {
        let (patience, mut watch) = (Patience::new("tcp", 15 * SECOND).unwrap(), Watch::new());
        let start = Instant::now();
        (0..600).step_by(step).find(|&second| {
            let (segments_received, unanswered, unsent_bytes) = info(second);
            let info = TcpInfo {
                unanswered,
                segments_received,
                unsent_bytes,
                ..TcpInfo::default()
            };
            watch.judge(info, start + second * SECOND, patience)
        })
    }

    #[test]
    fn silence_is_death_while_we_ask_or_wait_for_room() {
        assert_eq!(death(1, |_| (1, 2, 0)), Some(12));
        assert_eq!(death(1, |_| (1, 0, 1000)), Some(12));
    }

    #[test]
    fn a_stopped_peer_lives_while_its_machine_probes() {
        assert_eq!(death(1, |second| (second / 5, 9, 1000)), None);
    }

    #[test]
    fn our_own_absence_is_not_held_against_the_peer() {
        assert_eq!(death(50, |second| (second / 120, 0, 1000)), None);
    }
}
