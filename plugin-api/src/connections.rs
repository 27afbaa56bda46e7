//! A table of per-connection state.

use crate::{ConnectionId, Error, Result};

/// Holds a `T` for each open connection of an interface.
#[derive(Debug)]
pub struct Connections<T>(Vec<Option<T>>);

impl<T> Default for Connections<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Connections<T> {
    /// Stores the state of a new connection.
    pub fn insert(&mut self, id: ConnectionId, state: T) -> &mut T {
        let index = id.0 as usize;
        if self.0.len() <= index {
            self.0.resize_with(index + 1, || None);
        }
        self.0[index].insert(state)
    }

    /// The state of a connection, or an error if it is not open.
    #[inline]
    pub fn get(&mut self, id: ConnectionId) -> Result<&mut T> {
        match self.0.get_mut(id.0 as usize) {
            Some(Some(state)) => Ok(state),
            _ => Err(Error::invalid("the connection is not open")),
        }
    }

    /// Takes out the state of a connection.
    pub fn remove(&mut self, id: ConnectionId) -> Option<T> {
        self.0.get_mut(id.0 as usize)?.take()
    }

    /// Every open connection.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (ConnectionId, &mut T)> {
        (0..)
            .zip(&mut self.0)
            .filter_map(|(id, state)| Some((ConnectionId(id), state.as_mut()?)))
    }

    /// The ids of the open connections.
    pub fn ids(&self) -> Vec<ConnectionId> {
        (0..)
            .zip(&self.0)
            .filter(|(_, state)| state.is_some())
            .map(|(id, _)| ConnectionId(id))
            .collect()
    }
}
