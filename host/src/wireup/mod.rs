//! The lives of endpoints, peers and connections, as state machines.
//!
//! None of them does I/O or reads a clock. The worker reports what happened and when, and carries
//! out the actions that it gets back. `docs/protocol.md` draws the states.

#![forbid(unsafe_code)]

mod directory;
mod endpoints;
mod farewell;
mod governor;
mod life;
mod lobby;
mod request;
mod route;
mod silence;

pub(crate) use directory::Directory;
pub(crate) use endpoints::{Endpoints, Holder};
pub(crate) use farewell::Farewell;
pub(crate) use governor::{Governor, SAMPLE_PERIOD, Sample};
pub(crate) use life::{Admission, Consent, Ending, Life, Sweep};
pub(crate) use lobby::{Lobby, Overdue};
pub use request::ConnectionRequest;
pub(crate) use request::Ticket;
pub(crate) use route::{Action, Flow, Loss, Node, Plan, Route, RouteEvent};
pub(crate) use silence::Silence;

/// What a peer did wrong, to follow "the peer broke the protocol: ".
pub(crate) type Breach = &'static str;

pub(crate) const OUT_OF_TURN: Breach = "it spoke out of turn";
