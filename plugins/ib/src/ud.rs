//! The `ud` transport: one queue pair, however many peers there are.

use crate::datagram::{Event, HEADER, Helpers, Hub, Name, Sizes};
use crate::options::Options;
use crate::port::{Address, Port, Ports};
use crate::verbs::check_memlock;
use polyrail_plugin_api::optional::{Delivery, Position, Wakeup};
use polyrail_plugin_api::*;
use rustc_hash::FxHashMap;
use std::{os::fd::BorrowedFd, sync::Arc};

pub struct Ud {
    ports: Ports,
    helpers: Helpers,
}

fn sizes(port: &Port) -> Sizes {
    Sizes {
        packet: port.place.mtu_bytes(),
        receives: port.options.receive_buffers,
        sends: port.options.receive_buffers / 2,
    }
}

fn max_payload(port: &Port) -> usize {
    port.place.mtu_bytes() - HEADER - MAX_HEADER
}

impl Transport for Ud {
    type Interface = UdInterface;

    fn start(settings: &Settings) -> Result<Self> {
        Ok(Self {
            ports: Ports::discover(Options::read(settings)?)?,
            helpers: Helpers::default(),
        })
    }

    fn devices(&self) -> Vec<Device> {
        self.ports.devices(|port| {
            if max_payload(port) < MIN_PAYLOAD {
                let mtu = port.place.mtu_bytes();
                return Err(Error::unavailable(format!(
                    "its MTU is {mtu}; raise it to 1024"
                )));
            }
            check_memlock(sizes(port).pinned_bytes())?;
            let costs = Costs {
                latency_ns: crate::rc::LATENCY_NS + 200,
                overhead_ns: 120,
                // Each byte is copied on both sides, a packet at a time.
                bandwidth: (port.bandwidth / 4 * 3).min(6_000_000_000),
                poll_ns: 40,
                peer_latency_ps: 0,
            };
            Ok((max_payload(port), costs))
        })
    }

    fn open(&self, device: usize) -> Result<UdInterface> {
        let port = self.ports.get(device)?;
        Ok(UdInterface {
            hub: Hub::new(port, sizes(port), &self.helpers)?,
            port: port.clone(),
            names: Connections::default(),
            connections: FxHashMap::default(),
        })
    }
}

pub struct UdInterface {
    hub: Hub,
    port: Arc<Port>,
    /// With the position that the hub last gave, since it forgets a link some time after its end.
    names: Connections<(Name, Position)>,
    connections: FxHashMap<Name, ConnectionId>,
}

impl Interface for UdInterface {
    fn address(&self) -> Vec<u8> {
        self.hub.address.to_bytes()
    }

    fn reach(&self, address: &[u8]) -> Result<Reach> {
        let peer = Address::parse(address)?.place;
        let reach = self.port.reach(&peer)?;
        // A message is one packet, and either side may send its longest.
        let (ours, theirs) = (self.port.place.mtu_bytes(), peer.mtu_bytes());
        if ours != theirs {
            return Err(Error::unreachable(format!(
                "this port's MTU is {ours} and the peer's {theirs}; make them equal, or use rc"
            )));
        }
        Ok(reach)
    }

    fn connect(&mut self, connection: ConnectionId, address: &[u8]) -> Result<()> {
        self.reach(address)?;
        let name = self.hub.open(address)?;
        self.names.insert(connection, (name, Position::default()));
        self.connections.insert(name, connection);
        Ok(())
    }

    fn disconnect(&mut self, connection: ConnectionId, _: &mut Events<'_>) {
        if let Some((name, _)) = self.names.remove(connection) {
            self.connections.remove(&name);
            self.hub.close(name);
        }
    }

    #[inline]
    fn send(&mut self, connection: ConnectionId, message: Message<'_>) -> Result<Sent> {
        let (name, position) = self.names.get(connection)?;
        let fill = |target: &mut [u8]| message.copy_payload(target);
        let sent = (self.hub).send(*name, message.header(), message.payload_len(), fill)?;
        position.sent += u64::from(sent == Sent::Taken);
        Ok(sent)
    }

    #[inline]
    fn progress(&mut self, events: &mut Events<'_>, housekeeping: bool) -> Result<bool> {
        let mut refused = Vec::new();
        let moved = self.hub.progress(|name, event| {
            match (event, self.connections.get(&name)) {
                (Event::Message(header, payload), Some(&connection)) => {
                    return events.message(connection, header, payload);
                }
                (Event::Lost(reason, last), Some(&connection)) => {
                    self.names.insert(connection, (name, last));
                    events.lost(connection, reason);
                }
                (Event::Opened, _) => match events.accepted() {
                    Some(connection) => {
                        self.names.insert(connection, (name, Position::default()));
                        self.connections.insert(name, connection);
                    }
                    None => refused.push(name),
                },
                (_, None) => {}
            }
            Flow::MORE
        })?;
        refused.into_iter().for_each(|name| self.hub.close(name));
        if housekeeping {
            // The hub has already ended the links that these concern.
            self.hub.faults();
        }
        Ok(moved)
    }

    fn close(self, _: &mut Events<'_>) {
        self.hub.finish();
    }
}

impl Delivery for UdInterface {
    fn delivery(&mut self, connection: ConnectionId) -> Result<Position> {
        let (name, position) = self.names.get(connection)?;
        *position = self.hub.delivery(*name).unwrap_or(*position);
        Ok(*position)
    }
}

impl Wakeup for UdInterface {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.hub.descriptor()
    }

    fn arm(&mut self) -> Result<bool> {
        self.hub.arm()
    }
}
