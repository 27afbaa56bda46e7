//! A transport whose frames wait, in plain sight, until they are let through.

use polyrail_plugin_api::optional::Manager;
use polyrail_plugin_api::{
    ConnectionId, Connections, Costs, Device, Error, Events, Interface, ListenerId, MIN_PAYLOAD,
    Message, Module, Offer, Placement, Reach, Result, Sent, Settings, Transport,
};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::SocketAddr;

/// The frames that one direction holds before sends block.
const WINDOW: usize = 32;

#[derive(Clone, Default)]
pub struct Frame {
    pub header: Vec<u8>,
    pub payload: Vec<u8>,
}

/// One end of a connection. The other is at this one's index with the lowest bit flipped.
#[derive(Default)]
pub struct End {
    /// What it has yet to receive.
    pub inbox: VecDeque<Frame>,
    /// It loses the connection once the inbox is empty.
    pub ended: bool,
}

#[derive(Default)]
pub struct Board {
    pub ends: Vec<End>,
    /// For each interface, the ends to accept.
    pub backlogs: Vec<Vec<(usize, ListenerId)>>,
    pub listener: Option<(usize, ListenerId)>,
    /// The frames that may still be delivered.
    pub allowance: usize,
    /// Whether frames come by `place`, and are complete only in the next call.
    pub placing: bool,
    /// Whether new connections fail.
    pub down: bool,
}

impl Board {
    /// Joins a new end to an interface, and gives the index of the new end.
    pub fn join(&mut self, interface: usize, listener: ListenerId) -> Result<usize> {
        let near = self.ends.len();
        let backlog = self.backlogs.get_mut(interface).filter(|_| !self.down);
        let backlog = backlog.ok_or_else(|| Error::unreachable("nothing answers"))?;
        backlog.push((near + 1, listener));
        self.ends.resize_with(near + 2, End::default);
        Ok(near)
    }

    pub fn cut(&mut self, end: usize) {
        for end in [end, end ^ 1] {
            self.ends[end].ended = true;
        }
    }
}

thread_local! {
    pub static BOARD: RefCell<Board> = RefCell::default();
}

pub fn module() -> Module {
    Module::new("wires", "").transport(Offer::<Wires>::new("wires").manager())
}

struct Wires;

impl Transport for Wires {
    type Interface = Jack;

    fn start(_: &Settings) -> Result<Self> {
        Ok(Self)
    }

    fn devices(&self) -> Vec<Device> {
        let costs = Costs {
            latency_ns: 1000,
            overhead_ns: 50,
            bandwidth: 1 << 30,
            poll_ns: 10,
            peer_latency_ps: 0,
        };
        Vec::from(["wire0", "wire1"].map(|name| Device::new(name, MIN_PAYLOAD, costs)))
    }

    fn open(&self, device: usize) -> Result<Jack> {
        let index = BOARD.with_borrow_mut(|board| {
            board.backlogs.push(Vec::new());
            board.backlogs.len() - 1
        });
        Ok(Jack {
            address: [index as u8, device as u8],
            plugs: Connections::default(),
        })
    }
}

#[derive(Default)]
struct Plug {
    end: usize,
    placing: Option<(Placement, Vec<u8>)>,
    lost: bool,
}

struct Jack {
    /// Its index on the board, and its device.
    address: [u8; 2],
    plugs: Connections<Plug>,
}

impl Jack {
    fn plug(&mut self, id: ConnectionId, end: usize) {
        self.plugs.insert(id, Plug::default()).end = end;
    }
}

impl Interface for Jack {
    fn address(&self) -> Vec<u8> {
        self.address.to_vec()
    }

    fn reach(&self, address: &[u8]) -> Result<Reach> {
        match address {
            [_, device] if *device == self.address[1] => Ok(Reach::DIRECT),
            _ => Err(Error::unreachable("it is on another wire")),
        }
    }

    fn connect(&mut self, id: ConnectionId, address: &[u8]) -> Result<()> {
        self.reach(address)?;
        let end = BOARD.with_borrow_mut(|board| board.join(address[0].into(), ListenerId::NONE))?;
        self.plug(id, end);
        Ok(())
    }

    fn disconnect(&mut self, id: ConnectionId, events: &mut Events<'_>) {
        if let Some(plug) = self.plugs.remove(id) {
            if let Some((placement, _)) = plug.placing {
                events.fail(placement, &Error::cancelled());
            }
            BOARD.with_borrow_mut(|board| {
                board.ends[plug.end].inbox.clear();
                board.cut(plug.end);
            });
        }
    }

    fn send(&mut self, id: ConnectionId, message: Message<'_>) -> Result<Sent> {
        let end = self.plugs.get(id)?.end;
        BOARD.with_borrow_mut(|board| match &mut board.ends[end ^ 1] {
            End { ended: true, .. } => Err(Error::unreachable("the wire was cut")),
            End { inbox, .. } if inbox.len() >= WINDOW => Ok(Sent::WouldBlock),
            End { inbox, .. } => {
                inbox.push_back(Frame {
                    header: message.header().to_vec(),
                    payload: Vec::from_iter(message.parts()).concat(),
                });
                Ok(Sent::Taken)
            }
        })
    }

    fn progress(&mut self, events: &mut Events<'_>, _: bool) -> Result<bool> {
        BOARD.with_borrow_mut(|board| {
            let backlog = std::mem::take(&mut board.backlogs[usize::from(self.address[0])]);
            let mut moved = !backlog.is_empty();
            for (end, listener) in backlog {
                match events.accepted_on(listener) {
                    Some(id) => self.plug(id, end),
                    None => board.cut(end),
                }
            }
            for (id, plug) in self.plugs.iter_mut().filter(|(_, plug)| !plug.lost) {
                moved |= plug.receive(id, board, events);
            }
            Ok(moved)
        })
    }

    fn close(mut self, events: &mut Events<'_>) {
        for id in self.plugs.ids() {
            self.disconnect(id, events);
        }
    }
}

impl Plug {
    fn receive(&mut self, id: ConnectionId, board: &mut Board, events: &mut Events<'_>) -> bool {
        let mut moved = false;
        if let Some((mut placement, payload)) = self.placing.take() {
            let buffer = placement.buffer(events.call());
            buffer.copy_from_slice(&payload[..buffer.len()]);
            events.complete(placement);
            moved = true;
        }
        let end = &mut board.ends[self.end];
        while board.allowance > 0
            && let Some(Frame { header, payload }) = end.inbox.pop_front()
        {
            board.allowance -= 1;
            if board.placing {
                self.placing = Some((events.place(id, &header, payload.len()), payload));
                return true;
            }
            events.message(id, &header, &payload);
            moved = true;
        }
        self.lost = end.ended && end.inbox.is_empty();
        if self.lost {
            events.lost(id, "the wire was cut");
        }
        moved || self.lost
    }
}

impl Manager for Jack {
    fn listen(&mut self, listener: ListenerId, address: SocketAddr) -> Result<SocketAddr> {
        BOARD.with_borrow_mut(|board| board.listener = Some((self.address[0].into(), listener)));
        Ok(address)
    }

    fn stop_listening(&mut self, _: ListenerId) {
        BOARD.with_borrow_mut(|board| board.listener = None);
    }

    fn dial(&mut self, id: ConnectionId, _: SocketAddr, _: Option<SocketAddr>) -> Result<()> {
        let end = BOARD.with_borrow_mut(|board| match board.listener {
            Some((interface, listener)) => board.join(interface, listener),
            None => Err(Error::unreachable("nothing listens")),
        })?;
        self.plug(id, end);
        Ok(())
    }

    fn ends(&mut self, _: ConnectionId) -> Result<(SocketAddr, SocketAddr)> {
        Ok((NOWHERE, NOWHERE))
    }
}

/// The one socket address of the board.
pub const NOWHERE: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 1);
