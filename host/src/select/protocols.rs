//! Which protocol is cheapest at each size.

use super::tuning::Scheme;
use super::{Local, Protocol, Tuning};
use polyrail_loader::abi::Capabilities;

/// The longest payload sent before its receiver asks, whatever the settings.
pub(crate) const MAX_EAGER: usize = 16 << 20;
/// Costs never place the threshold outside this range. Programs rely on small sends not waiting,
/// and the upper end is what a peer's credit always covers.
const AUTOMATIC_EAGER: (usize, usize) = (8 << 10, 96 << 10);
/// A lane with so long a hop, which streams its payloads, sends at once
/// while a rendezvous would add this share to a payload's time, up to this size.
const DISTANT_EAGER: (u64, f64, usize) = (4_000, 0.15, 512 << 10);
/// The share of messages assumed to arrive before their receive, and so to be copied once more.
const UNEXPECTED_SHARE: f64 = 0.1;
/// What the two hosts spend on a rendezvous, besides its frames' time on the lane.
const RENDEZVOUS_NS: u64 = 600;
/// A rail's piece takes at least this many times its lane's overhead to send, within these sizes.
const PIECE_OVERHEADS: f64 = 8.0;
const LEAST_PIECE: (usize, usize) = (16 << 10, 128 << 10);
/// A frame costs the two hosts about as much as copying so many bytes.
const FRAME_BYTES: usize = 4 << 10;
/// The shortest piece of a lone payload that goes through shared memory.
const LEAST_OVERLAP_PIECE: usize = 8 << 10;

/// Registering memory and letting it go again: nanoseconds, and bytes each second.
const REGISTRATION: (u64, u64) = (16_000, 16_000_000_000);
/// No copy stands in for a registration beyond this size, whatever the costs.
const MOST_COPIED: usize = 1 << 20;
/// Up to this size, a copy costs less than finding a registration and waiting for the device.
const SHORT_TRANSFER: usize = 1 << 10;

/// A copy between a GPU and the host: its start and end in nanoseconds, and its bytes each second.
const GPU_COPY: (u64, u64) = (6_000, 25_000_000_000);

/// Where a payload is, as far as the choice of its protocol goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemoryClass {
    Host,
    /// A GPU's, which some rail's device can reach.
    Direct,
    /// A GPU's, which a peer on this machine can copy from.
    Shared,
    /// A GPU's, which goes through host memory.
    Staged,
}

/// The table of one lane's protocols. Sending and `polyrail lanes` both read it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Protocols {
    /// Payloads shorter than this leave at once, on the lane. The others wait for their receiver,
    /// except that rails never make a tagged one wait: it is fetched unasked.
    pub rendezvous_from: usize,
    /// What that is for a lane alone, and for one with rails, which only a rendezvous can use.
    thresholds: [usize; 2],
    /// From this size a receiver reads the payload; below, it asks for it in pieces.
    pub get_from: Option<usize>,
    /// Whether the receiver times both ways and takes the faster, so that `get_from` is only a guess.
    is_adaptive: bool,
    /// Whether the sender's device writes a payload that is not read.
    is_written: bool,
    /// The longest payload of one frame.
    max_payload: usize,
    /// From this size a device does a get, if it can; below, a message costs less.
    pub device_get_from: usize,
    /// Whether the device writes a peer's memory itself, and for less than a message costs.
    pub device_put: bool,
    /// Up to this size, this side's CPU can do a put or get for a peer that is slow to answer.
    pub unaided_to: usize,
    /// Up to this size, a device's put or get goes through the plugin's own buffers.
    pub buffered_to: usize,
    /// From this size, memory that cannot stay registered is registered for one transfer. Below, it
    /// is copied.
    pub register_from: usize,
    /// `rendezvous_from` for GPU memory that a peer on this machine can copy from.
    pub gpu_copy_from: usize,
    /// The shortest piece worth giving to a rail. Payloads are striped from twice this.
    pub least_piece: usize,
    /// The shortest piece into which a lone payload is cut, so that both ends copy at once.
    pub overlap_piece: usize,
}

/// A time that grows in a line with size.
#[derive(Clone, Copy)]
struct Cost {
    fixed_ns: f64,
    ns_per_byte: f64,
}

impl Cost {
    fn new(fixed_ns: u64, bandwidth: u64) -> Self {
        Self {
            fixed_ns: fixed_ns as f64,
            ns_per_byte: 1e9 / bandwidth.max(1) as f64,
        }
    }

    /// The size from which `self` is no dearer than `other`, if it stays so.
    fn wins_from(self, other: Self) -> Option<usize> {
        let (deficit, gain) = (
            self.fixed_ns - other.fixed_ns,
            other.ns_per_byte - self.ns_per_byte,
        );
        (gain > 0.0).then(|| (deficit / gain) as usize)
    }
}

impl Protocols {
    pub fn new(lane: &Local, tuning: &Tuning) -> Self {
        let (costs, one_sided) = (lane.device.costs, lane.device.one_sided);
        let hop_ns = costs.latency_ns.saturating_add(costs.overhead_ns);
        let mut eager = Cost::new(hop_ns, costs.bandwidth);
        eager.ns_per_byte += UNEXPECTED_SHARE * 1e9 / tuning.copy_bandwidth;
        let handshake_ns = hop_ns.saturating_mul(2).saturating_add(RENDEZVOUS_NS);
        let mut stream = Cost::new(handshake_ns.saturating_add(hop_ns), costs.bandwidth);
        if lane.needs_registration && !lane.can(Capabilities::NO_BOUNCE) {
            // Such a device sends messages from its own buffers, which a get leaves out.
            eager.ns_per_byte += 1e9 / tuning.copy_bandwidth;
            stream.ns_per_byte += 1e9 / tuning.copy_bandwidth;
        }
        let get = Cost::new(
            handshake_ns.saturating_add(one_sided.latency_ns),
            one_sided.bandwidth,
        );

        let get_from = match tuning.scheme {
            _ if one_sided.max_get == 0 => None,
            Scheme::Stream | Scheme::Put => None,
            Scheme::Get => Some(0),
            Scheme::Cheapest => get.wins_from(stream),
        };
        let by_cost = stream
            .wins_from(eager)
            .into_iter()
            .chain(get_from.and(get.wins_from(eager)))
            .min();
        let is_adaptive = tuning.scheme == Scheme::Cheapest
            && one_sided.max_get > 0
            && lane.can(
                Capabilities::CPU_GET | Capabilities::NEVER_CUT | Capabilities::FREE_REGISTRATION,
            );
        let automatic = (by_cost.unwrap_or(usize::MAX)).clamp(AUTOMATIC_EAGER.0, AUTOMATIC_EAGER.1);
        // One more, so that a threshold that lands on a round size leaves that size eager.
        let rendezvous_from = tuning
            .rendezvous_threshold
            .unwrap_or(automatic + 1)
            .min(MAX_EAGER);
        let (least_hop_ns, share, longest) = DISTANT_EAGER;
        let is_distant = hop_ns >= least_hop_ns && one_sided.max_get == 0;
        let dwarfing = handshake_ns as f64 / share / stream.ns_per_byte;
        let dwarfing = (dwarfing as usize)
            .min(by_cost.unwrap_or(longest))
            .min(longest);
        let alone = match tuning.rendezvous_threshold {
            None if is_distant => rendezvous_from.max(dwarfing / 4096 * 4096 + 1),
            _ => rendezvous_from,
        };
        let mut staged = Cost::new(hop_ns.saturating_add(2 * GPU_COPY.0), GPU_COPY.1 / 2);
        staged.ns_per_byte += eager.ns_per_byte;
        let gpu_copy = Cost::new(
            hop_ns.saturating_mul(2).saturating_add(GPU_COPY.0),
            GPU_COPY.1,
        );
        let gpu_copy_from = match (tuning.rendezvous_threshold, gpu_copy.wins_from(staged)) {
            (None, Some(size)) => rendezvous_from.min(size.max(AUTOMATIC_EAGER.0) + 1),
            _ => rendezvous_from,
        };
        let piece = PIECE_OVERHEADS * costs.overhead_ns as f64 * costs.bandwidth as f64 / 1e9;
        let buffered = lane.device.buffered.max_length;
        let copy = Cost {
            fixed_ns: 0.0,
            ns_per_byte: 1e9 / tuning.copy_bandwidth + costs.overhead_ns as f64 / buffered as f64,
        };
        let register_from = match (buffered, tuning.scheme) {
            (0, _) | (_, Scheme::Get | Scheme::Put) => 0,
            _ => (Cost::new(REGISTRATION.0, REGISTRATION.1).wins_from(copy))
                .map_or(MOST_COPIED, |size| size.min(MOST_COPIED)),
        };
        Self {
            buffered_to: buffered.min(SHORT_TRANSFER),
            register_from,
            rendezvous_from: alone,
            thresholds: [alone, rendezvous_from],
            gpu_copy_from,
            is_adaptive,
            is_written: tuning.scheme == Scheme::Put && one_sided.max_put > 0,
            max_payload: lane.device.max_payload,
            get_from: get_from.map(|size| size.max(1)),
            device_get_from: match lane.can(Capabilities::CPU_GET) {
                true => AUTOMATIC_EAGER.0,
                false => 0,
            },
            device_put: one_sided.max_put > 0 && !lane.can(Capabilities::CPU_PUT),
            unaided_to: match lane.can(Capabilities::CPU_PUT | Capabilities::CPU_GET) {
                true => one_sided.max_put.min(one_sided.max_get),
                false => 0,
            },
            overlap_piece: match lane.can(Capabilities::CPU_COPY) && piece < LEAST_PIECE.0 as f64 {
                true => LEAST_OVERLAP_PIECE,
                false => usize::MAX,
            },
            least_piece: (piece as usize).clamp(LEAST_PIECE.0, LEAST_PIECE.1),
        }
    }

    pub fn threshold_beside_rails(&self) -> usize {
        self.thresholds[1]
    }

    pub fn set_has_rails(&mut self, has_rails: bool) {
        self.rendezvous_from = self.thresholds[usize::from(has_rails)];
    }

    #[inline]
    pub fn choose(&self, length: usize, memory: MemoryClass) -> Protocol {
        let waits_from = match memory {
            MemoryClass::Host => self.thresholds[0],
            MemoryClass::Shared => self.gpu_copy_from,
            MemoryClass::Direct | MemoryClass::Staged => self.thresholds[1],
        };
        match memory {
            _ if length < waits_from && length <= self.max_payload => Protocol::Eager,
            _ if length < waits_from => Protocol::Pipelined,
            MemoryClass::Host => self.rendezvous(length),
            MemoryClass::Direct | MemoryClass::Shared => Protocol::RendezvousGet,
            MemoryClass::Staged => Protocol::RendezvousStaged,
        }
    }

    /// How a payload moves that waits for its receiver, where devices can reach it.
    pub fn rendezvous(&self, length: usize) -> Protocol {
        match self.get_from {
            _ if self.is_adaptive => Protocol::RendezvousAdaptive,
            Some(from) if length >= from => Protocol::RendezvousGet,
            _ if self.is_written => Protocol::RendezvousPut,
            _ => Protocol::RendezvousStream,
        }
    }

    /// The longest frame of a payload that has the lane to itself. The receiver idles during the
    /// first, so the best length is where that costs as much as all the frames do.
    pub fn lone_piece(&self, length: usize) -> usize {
        let square = length.saturating_mul(FRAME_BYTES).max(1);
        (1 << square.ilog2().div_ceil(2)).max(self.overlap_piece)
    }

    pub fn striped_from(&self) -> usize {
        2 * self.least_piece
    }

    /// Striping needs the receiver's help, which the sends that programs take for small must not.
    pub fn striped_eager_from(&self) -> usize {
        self.striped_from().max(AUTOMATIC_EAGER.1 + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Config;
    use polyrail_loader::driver::Device;

    const FRAME: usize = 4 << 10;

    /// The table of a fast device that reads and writes its peers' memory.
    fn table(settings: &[(&str, &str)]) -> Protocols {
        let (mut config, mut device) = (Config::defaults(), Device::default());
        (settings.iter()).for_each(|(key, value)| config.set(key, value).unwrap());
        (device.costs.latency_ns, device.costs.bandwidth) = (1_000, 10_000_000_000);
        (device.one_sided.latency_ns, device.one_sided.bandwidth) = (2_000, 10_000_000_000);
        (device.one_sided.max_get, device.one_sided.max_put) = (1 << 30, 1 << 30);
        device.max_payload = FRAME;
        Protocols::new(
            &Local::new(0, "fast", &device, true),
            &Tuning::from(&config),
        )
    }

    #[test]
    fn each_protocol_starts_exactly_at_its_edge() {
        use {MemoryClass::*, Protocol::*};
        for (scheme, memory, long) in [
            ("get", Host, RendezvousGet),
            ("put", Host, RendezvousPut),
            ("stream", Host, RendezvousStream),
            ("stream", Direct, RendezvousGet),
            ("stream", Shared, RendezvousGet),
            ("get", Staged, RendezvousStaged),
        ] {
            let table = table(&[
                ("rendezvous.threshold", "20000"),
                ("rendezvous.scheme", scheme),
            ]);
            let chosen = [0, FRAME, FRAME + 1, 19_999, 20_000].map(|it| table.choose(it, memory));
            assert_eq!(chosen, [Eager, Eager, Pipelined, Pipelined, long]);
        }
    }

    #[test]
    fn small_sends_never_wait_by_default_and_huge_ones_always_do() {
        let by_default = table(&[]);
        assert!(
            (AUTOMATIC_EAGER.0 + 1..=AUTOMATIC_EAGER.1 + 1).contains(&by_default.rendezvous_from)
        );
        assert!(
            (AUTOMATIC_EAGER.0 + 1..=by_default.rendezvous_from)
                .contains(&by_default.gpu_copy_from)
        );
        assert_eq!(
            table(&[("rendezvous.threshold", "1 GiB")]).rendezvous_from,
            MAX_EAGER
        );
    }
}
