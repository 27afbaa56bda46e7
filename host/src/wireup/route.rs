//! The connections to one peer: which carries its messages, and which are rails for bulk data.
//!
//! A dialler sends `Hello` with the secret from the address. Unless connecting was proof enough, it
//! waits for `Welcome`, perhaps on several connections, and sends `Select` on the one it keeps. A
//! client sends `Request` instead, and the server dials back or selects the client's connection.

mod flows;
mod rails;
mod search;
#[cfg(test)]
mod tests;

pub(crate) use flows::Flow;

use super::{Breach, OUT_OF_TURN};
use crate::Address;
use crate::ids::ConnectionId;
use crate::memory::device::Pairing;
use crate::select::{Local, Selection, Tuning};
use polyrail_loader::abi::{Capabilities, DeviceFlags};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A dial that ends this late may have been dropped for its silence while this worker computed.
const SLOW_DIAL: Duration = Duration::from_millis(200);

/// This worker's side of every route.
#[derive(Clone, Copy)]
pub(crate) struct Node<'a> {
    /// By interface.
    pub locals: &'a [Local],
    pub tuning: &'a Tuning,
}

/// The ways to a peer whose address is known.
pub(crate) struct Plan {
    pub address: Address,
    pub selection: Selection,
    /// Candidates that were tried in vain, with the cause.
    pub failures: Vec<(usize, String)>,
}

pub(crate) enum RouteEvent {
    /// Something needs a lane.
    Wanted,
    /// The outcome of an [`Action::Dial`].
    Dialed {
        candidate: usize,
        result: Result<ConnectionId, String>,
    },
    /// A connection that was made by socket address, at either end.
    Met {
        connection: ConnectionId,
        iface: usize,
    },
    /// The plugin has taken a connection's first frames, so the peer's machine has answered.
    Connected(ConnectionId),
    /// An accepted connection has proved itself. If both sides dial at once, the one that `leads`
    /// chooses for both: one connection is faster than two, as replies carry the acknowledgements.
    Hello {
        connection: ConnectionId,
        iface: usize,
        resource: u16,
        chosen: bool,
        leads: bool,
    },
    Welcome {
        connection: ConnectionId,
        resource: u16,
        wait: bool,
    },
    Select {
        connection: ConnectionId,
        rail: bool,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Connect to one of the plan's candidates, and report [`RouteEvent::Dialed`].
    Dial { candidate: usize },
    Welcome {
        connection: ConnectionId,
        wait: bool,
    },
    /// Open the connection, and tell the peer.
    Select {
        connection: ConnectionId,
        rail: bool,
    },
    /// The lane is chosen, or has moved.
    Ready(ConnectionId),
    /// The connection is not needed.
    Drop(ConnectionId),
    /// The connection was not made within `connect.timeout`.
    TimedOut(ConnectionId),
    /// Every way has failed.
    GiveUp,
}

/// What the loss of a connection means.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Loss {
    /// It carried no traffic.
    Harmless,
    /// Another rail can carry on.
    Survivable,
    Fatal,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Phase {
    /// Dialled for one of the plan's candidates.
    Dialed {
        candidate: usize,
        welcomed: Option<Instant>,
        told_to_wait: bool,
    },
    /// Accepted and proven, but its dialler may still prefer another.
    Greeted {
        told_to_wait: bool,
    },
    /// Made by socket address. It carries traffic only if the server finds nothing better.
    Met,
    Open {
        rail: bool,
    },
    /// It waits to be disconnected. If another rail carries on, this says whether it was the lane.
    Lost(Option<(bool, String)>),
}

struct Member {
    id: ConnectionId,
    iface: usize,
    /// The index of the peer's device in its context.
    resource: Option<u16>,
    phase: Phase,
    /// When it was dialled, until the peer's machine answers.
    connecting_since: Option<Instant>,
    began: Instant,
    /// Whether it keeps its frames until they are acknowledged.
    protected: bool,
    flow: Option<Flow>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Nothing has needed a lane yet.
    Idle,
    Searching {
        /// The first candidate not yet tried.
        next: usize,
        last_dial: Instant,
        /// Each peer gets one second try, for a connection that it dropped for its silence.
        retried: bool,
    },
    Ready,
    /// The peer is going, and nothing more is sent.
    Halted,
}

pub(crate) struct Route {
    lane: Option<ConnectionId>,
    stage: Stage,
    rails: Vec<ConnectionId>,
    members: Vec<Member>,
    plan: Option<Box<Plan>>,
    actions: VecDeque<Action>,
    /// The rails that GPU memory needs besides.
    pub pairing: Pairing,
    /// Whether it has ever had open connections on several devices that can be cut.
    protected: bool,
    /// When to dial lost rails again, and how many lanes there were before.
    redial: Option<(Instant, usize)>,
}

impl Route {
    pub fn new(plan: Option<Box<Plan>>) -> Self {
        Self {
            lane: None,
            stage: Stage::Idle,
            rails: Vec::new(),
            members: Vec::new(),
            plan,
            actions: VecDeque::new(),
            pairing: Pairing::default(),
            protected: false,
            redial: None,
        }
    }

    /// A route to the same address, with no history.
    pub fn renewed(&mut self) -> Self {
        let mut plan = self.plan.take();
        plan.iter_mut().for_each(|plan| plan.failures.clear());
        Self::new(plan)
    }

    pub fn plan(&self) -> Option<&Plan> {
        self.plan.as_deref()
    }

    pub fn set_plan(&mut self, plan: Box<Plan>) {
        self.plan = Some(plan);
    }

    /// The connection that carries messages.
    #[inline(always)]
    pub fn lane(&self) -> Option<ConnectionId> {
        self.lane
    }

    /// More connections for bulk data.
    #[inline(always)]
    pub fn rails(&self) -> &[ConnectionId] {
        &self.rails
    }

    /// The connections that may carry bulk data.
    pub fn carriers(&self) -> impl Iterator<Item = ConnectionId> + '_ {
        self.lane.into_iter().chain(self.rails.iter().copied())
    }

    /// Every connection, whatever its phase.
    #[inline]
    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> + '_ {
        self.members.iter().map(|member| member.id)
    }

    /// The connections on which the peer has proved itself, or that this end has opened.
    pub fn proven(&self) -> impl Iterator<Item = ConnectionId> + '_ {
        let members = self.members.iter();
        members
            .filter(|it| matches!(it.phase, Phase::Open { .. } | Phase::Greeted { .. }))
            .map(|it| it.id)
    }

    /// The same by place, for a caller that changes the worker between two of them.
    #[inline(always)]
    pub fn connection(&self, place: usize) -> Option<ConnectionId> {
        self.members.get(place).map(|member| member.id)
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        matches!(self.stage, Stage::Idle)
    }

    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        matches!(self.stage, Stage::Ready)
    }

    pub fn is_searching(&self) -> bool {
        matches!(self.stage, Stage::Searching { .. })
    }

    /// The connection that was made by socket address, unless it carries traffic.
    pub fn meeting(&self) -> Option<ConnectionId> {
        let found = self.members.iter().find(|it| it.phase == Phase::Met);
        found.map(|member| member.id)
    }

    /// The index of the peer's device at the far end of a connection.
    pub fn remote_resource(&self, id: ConnectionId) -> Option<u16> {
        self.member(id)?.resource
    }

    /// The candidate that joins the same two devices as a connection.
    pub fn candidate_of(&self, id: ConnectionId) -> Option<usize> {
        let (plan, member) = (self.plan.as_ref()?, self.member(id)?);
        plan.selection.candidates.iter().position(|candidate| {
            candidate.local == member.iface
                && Some(plan.address.entries()[candidate.remote].resource) == member.resource
        })
    }

    /// How soon it must be looked at again if nothing happens.
    pub fn patience(&self, now: Instant) -> Option<Duration> {
        let connecting = self.members.iter().any(|it| it.connecting_since.is_some());
        match self.stage {
            Stage::Searching { .. } => Some(Duration::ZERO),
            Stage::Ready => (self.redial.map(|(due, _)| due - now))
                .or(connecting.then_some(rails::REDIAL_PERIOD)),
            Stage::Idle | Stage::Halted => None,
        }
    }

    /// Says whether the event's connection may now carry traffic.
    pub fn handle(&mut self, event: RouteEvent, node: Node, now: Instant) -> Result<bool, Breach> {
        match event {
            RouteEvent::Wanted if self.is_idle() => {
                self.stage = Stage::Searching {
                    next: 0,
                    last_dial: now,
                    retried: false,
                };
            }
            RouteEvent::Wanted => {}
            RouteEvent::Dialed { candidate, result } => {
                return Ok(self.on_dialed(candidate, result, node, now));
            }
            RouteEvent::Met { connection, iface } => {
                let is_client = self.plan.is_none();
                self.add(connection, iface, None, Phase::Met, now)
                    .connecting_since = is_client.then_some(now);
            }
            RouteEvent::Connected(id) => self.member_mut(id)?.connecting_since = None,
            RouteEvent::Hello {
                connection,
                iface,
                resource,
                chosen,
                leads,
            } => {
                let wait = !chosen && leads && self.is_searching();
                let phase = match chosen {
                    true => Phase::Open { rail: false },
                    false => Phase::Greeted { told_to_wait: wait },
                };
                self.add(connection, iface, Some(resource), phase, now);
                self.actions.push_back(Action::Welcome { connection, wait });
                return Ok(chosen);
            }
            RouteEvent::Welcome {
                connection,
                resource,
                wait,
            } => {
                let member = self.member_mut(connection)?;
                match &mut member.phase {
                    Phase::Dialed {
                        welcomed,
                        told_to_wait,
                        ..
                    } => (*welcomed, *told_to_wait) = (welcomed.or(Some(now)), wait),
                    Phase::Met => member.resource = Some(resource),
                    // A choice can cross the last `Welcome`.
                    Phase::Open { .. } => {}
                    _ => return Err(OUT_OF_TURN),
                }
            }
            RouteEvent::Select { connection, rail } => {
                let member = self.member_mut(connection)?;
                match member.phase {
                    Phase::Greeted { .. } | Phase::Met => member.phase = Phase::Open { rail },
                    // Both ends may choose a connection at once.
                    Phase::Open { .. } => {}
                    _ => return Err(OUT_OF_TURN),
                }
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The next thing to do. Call it until it gives `None`.
    pub fn next_action(&mut self, node: Node, now: Instant) -> Option<Action> {
        if self.actions.is_empty() {
            let is_late = |since| now - since > node.tuning.connect_timeout;
            let mut members = self.members.iter_mut();
            let late = |it: &mut Member| {
                it.connecting_since
                    .take_if(|since| is_late(*since))
                    .map(|_| it.id)
            };
            if let Some(late) = members.find_map(late) {
                return Some(Action::TimedOut(late));
            }
            match self.stage {
                Stage::Searching { .. } => self.search(node, now),
                Stage::Ready => self.tend_rails(node, now),
                Stage::Idle | Stage::Halted => {}
            }
        }
        self.actions.pop_front()
    }

    /// The open connections that must now start to keep their frames, since there are several.
    pub fn newly_protected(&mut self, node: Node) -> Vec<ConnectionId> {
        let is_rail = |member: &Member| {
            let capabilities = node.locals[member.iface].device.capabilities;
            matches!(member.phase, Phase::Open { .. })
                && !capabilities.contains(Capabilities::NEVER_CUT)
        };
        let mut ifaces = self
            .members
            .iter()
            .filter(|it| is_rail(it) && it.flow.is_none())
            .map(|it| it.iface);
        let first = ifaces.next();
        self.protected |= ifaces.any(|iface| Some(iface) != first);
        let has_flows = self.members.iter().any(Member::is_open_flow);
        // Flows fall back on the lane, even one that a listener on the loopback interface accepted.
        let keeps = |member: &Member| match has_flows {
            true => matches!(member.phase, Phase::Open { .. }),
            false => self.protected && is_rail(member),
        };
        let due = (self.members.iter_mut()).filter(|it| keeps(it) && !it.protected);
        Vec::from_iter(due.map(|member| {
            member.protected = true;
            member.id
        }))
    }

    /// A connection that can carry a lost one's frames, and the lane if that can.
    pub fn survivor(&self, preferred: Option<ConnectionId>) -> Option<ConnectionId> {
        let able = |id: &ConnectionId| {
            (self.member(*id))
                .is_some_and(|it| it.protected && matches!(it.phase, Phase::Open { .. }))
        };
        self.lane
            .into_iter()
            .chain(preferred)
            .chain(self.carriers())
            .chain(self.connections())
            .find(able)
    }

    /// Stops using a connection, which stays a member until it is [`remove`](Self::remove)d.
    pub fn on_lost(&mut self, id: ConnectionId, cause: &str, now: Instant) -> Loss {
        if let Some(loss) = self.on_flow_lost(id) {
            return loss;
        }
        let (candidate, carriers) = (self.candidate_of(id), self.lanes().count());
        let was_lane = self.lane.take_if(|lane| *lane == id).is_some();
        self.rails.retain(|&rail| rail != id);
        let Ok(member) = self.member_mut(id) else {
            return Loss::Harmless;
        };
        member.connecting_since = None;
        let (began, protected) = (member.began, member.protected);
        match std::mem::replace(&mut member.phase, Phase::Lost(None)) {
            Phase::Open { .. } => {}
            Phase::Dialed {
                candidate,
                welcomed,
                ..
            } => {
                match &mut self.stage {
                    Stage::Searching {
                        next,
                        retried: retried @ false,
                        ..
                    } if welcomed.is_none() && now - began > SLOW_DIAL => {
                        (*retried, *next) = (true, candidate.min(*next));
                    }
                    _ => self.note_failure(candidate, cause),
                }
                return Loss::Harmless;
            }
            _ => return Loss::Harmless,
        }
        let survivor = self
            .survivor(None)
            .filter(|_| protected && self.stage != Stage::Halted);
        let Some(survivor) = survivor else {
            return Loss::Fatal;
        };
        self.set_phase(id, Phase::Lost(Some((was_lane, cause.to_owned()))));
        // With only flows beside it, one of those takes its place between the same devices.
        if self.protected {
            self.miss_rail(carriers, now);
            candidate
                .into_iter()
                .for_each(|it| self.note_failure(it, cause));
        }
        // A worker with no lane yet may now take it for one.
        if !self.is_ready() {
            self.set_phase(survivor, Phase::Open { rail: false });
        }
        Loss::Survivable
    }

    /// Whether a connection is lost, and another rail carries on in its place.
    pub fn is_replaced(&self, id: ConnectionId) -> bool {
        (self.member(id)).is_some_and(|it| matches!(it.phase, Phase::Lost(Some(_))))
    }

    /// Forgets a connection. After a survivable loss, gives whether it was the lane, and the cause.
    pub fn remove(&mut self, id: ConnectionId) -> Option<(bool, String)> {
        self.lane.take_if(|lane| *lane == id);
        self.rails.retain(|&rail| rail != id);
        self.actions.retain(|action| {
            !matches!(*action, Action::Welcome { connection, .. } | Action::Select { connection, .. }
                | Action::Ready(connection) | Action::Drop(connection) if connection == id)
        });
        let place = self.members.iter().position(|member| member.id == id)?;
        match self.members.remove(place).phase {
            Phase::Lost(survivable) => survivable,
            _ => None,
        }
    }

    /// Makes a surviving connection the lane, in place of one that was lost.
    pub fn move_lane(&mut self, to: ConnectionId) {
        let iface = self.member(to).map(|member| member.iface);
        let rails = std::mem::take(&mut self.rails).into_iter();
        _ = self.member_mut(to).map(|member| member.flow = None);
        let elsewhere = |rail: &ConnectionId| {
            self.is_flow(*rail) || self.member(*rail).map(|it| it.iface) != iface
        };
        self.rails = rails.filter(elsewhere).collect();
        self.set_phase(to, Phase::Open { rail: false });
        self.lane = Some(to);
    }

    /// Sends nothing more and dials nothing more.
    pub fn halt(&mut self) {
        (self.stage, self.lane, self.redial) = (Stage::Halted, None, None);
        self.rails.clear();
        self.actions.clear();
    }

    fn on_dialed(
        &mut self,
        candidate: usize,
        result: Result<ConnectionId, String>,
        node: Node,
        now: Instant,
    ) -> bool {
        let (Some(plan), Ok(id)) = (&self.plan, &result) else {
            self.note_failure(candidate, &result.err().unwrap_or_default());
            return false;
        };
        let chosen = plan.selection.candidates[candidate];
        let resource = plan.address.entries()[chosen.remote].resource;
        let proves = node.locals[chosen.local].has(DeviceFlags::CONNECT_PROVES);
        let phase = match proves {
            true => Phase::Open {
                rail: self.is_ready(),
            },
            false => Phase::Dialed {
                candidate,
                welcomed: None,
                told_to_wait: false,
            },
        };
        let member = self.add(*id, chosen.local, Some(resource), phase, now);
        member.connecting_since = (!proves).then_some(now);
        if proves && self.is_searching() {
            self.choose(*id);
        }
        proves
    }

    fn add(
        &mut self,
        id: ConnectionId,
        iface: usize,
        resource: Option<u16>,
        phase: Phase,
        now: Instant,
    ) -> &mut Member {
        let place = self.members.len();
        // Most peers have one connection, and a job may have very many peers.
        self.members.reserve_exact(1);
        self.members.push(Member {
            id,
            iface,
            resource,
            phase,
            connecting_since: None,
            began: now,
            protected: false,
            flow: None,
        });
        &mut self.members[place]
    }

    fn member(&self, id: ConnectionId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    fn member_mut(&mut self, id: ConnectionId) -> Result<&mut Member, Breach> {
        let found = self.members.iter_mut().find(|member| member.id == id);
        found.ok_or(OUT_OF_TURN)
    }

    fn set_phase(&mut self, id: ConnectionId, phase: Phase) {
        if let Ok(member) = self.member_mut(id) {
            member.phase = phase;
        }
    }

    /// Has a connection that carries no traffic disconnected.
    fn discard(&mut self, id: ConnectionId) {
        self.set_phase(id, Phase::Lost(None));
        self.actions.push_back(Action::Drop(id));
    }

    fn note_failure(&mut self, candidate: usize, cause: &str) {
        if let Some(plan) = &mut self.plan {
            plan.failures.retain(|failure| failure.0 != candidate);
            plan.failures.push((candidate, cause.to_owned()));
        }
    }
}
