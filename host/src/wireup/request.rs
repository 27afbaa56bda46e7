//! A client's request for a connection, which any worker may answer.

use crate::ids::{ConnectionId, ListenerId};
use crate::{Address, Signal};
use polyrail_loader::driver::Identity;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

/// What became of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Decision {
    Connected,
    Rejected,
}

/// Carries the decision to the listening worker, which alone can tell the client of a rejection.
/// Dropping the answering end without a decision rejects.
#[derive(Debug)]
pub(crate) struct Ticket {
    decision: Arc<OnceLock<Decision>>,
    /// Set on the answering end.
    listener: Option<Signal>,
}

impl Ticket {
    /// The listening end and the answering end.
    pub fn pair(listener: Signal) -> (Self, Self) {
        let decision = Arc::<OnceLock<Decision>>::default();
        (
            Self {
                decision: decision.clone(),
                listener: None,
            },
            Self {
                decision,
                listener: Some(listener),
            },
        )
    }

    pub fn is_rejected(&self) -> bool {
        self.decision.get() == Some(&Decision::Rejected)
    }

    pub fn connected(self) {
        self.decision.get_or_init(|| Decision::Connected);
    }

    pub fn pairs_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.decision, &other.decision)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(listener) = &self.listener
            && self.decision.set(Decision::Rejected).is_ok()
        {
            listener.raise();
        }
    }
}

/// A client's request for a connection. Accept it on any worker; dropping it rejects the client.
#[derive(Debug)]
pub struct ConnectionRequest {
    pub(crate) listener: ListenerId,
    pub(crate) connection: ConnectionId,
    pub(crate) client_id: u64,
    pub(crate) session: u64,
    pub(crate) address: Address,
    pub(crate) ends: (SocketAddr, SocketAddr),
    pub(crate) identity: Option<Identity>,
    pub(crate) ticket: Ticket,
}

impl ConnectionRequest {
    /// The listener that it came to.
    pub fn listener(&self) -> ListenerId {
        self.listener
    }

    /// The number that the client chose to be known by.
    pub fn client_id(&self) -> u64 {
        self.client_id
    }

    /// The client's socket address.
    pub fn client_address(&self) -> SocketAddr {
        self.ends.1
    }

    /// The name in the certificate that the client proved to be its own, such as `CN=alice,O=Acme`.
    /// There is one only if the transport asked for it, as with `tls.require_client_certificate`.
    pub fn client_identity(&self) -> Option<&str> {
        Some(&*self.identity.as_ref()?.name).filter(|name| !name.is_empty())
    }

    /// That certificate, in DER.
    pub fn client_certificate(&self) -> Option<&[u8]> {
        Some(&self.identity.as_ref()?.certificate)
    }

    /// Turns the client down.
    pub fn reject(self) {}
}
