//! A queue of copies that many buffers share, each collecting the outcomes of its own.

use super::lock;
use polyrail_loader::abi::{DeviceCopy, Token};
use polyrail_loader::driver::{CopyQueue, DeviceMemory, Result};
use rustc_hash::FxHashMap;
use std::sync::{Arc, Mutex};

#[derive(Debug)]
pub(crate) struct Copier(Mutex<Queue>);

#[derive(Debug)]
struct Queue {
    /// An error once the plugin has failed. Copies that had started may then never end.
    plugin: Result<CopyQueue>,
    last_token: u64,
    ended: FxHashMap<u64, Result<()>>,
}

/// What became of a copy.
pub(super) enum Fate {
    Running,
    Ended(Result<()>),
    /// The plugin broke, so the GPU may touch the memory at any time.
    Lost(polyrail_loader::driver::Error),
}

impl Copier {
    pub(super) fn new(module: &Arc<DeviceMemory>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Queue {
            plugin: module.open_queue(),
            last_token: 0,
            ended: FxHashMap::default(),
        })))
    }

    /// Starts a copy under a new token.
    ///
    /// # Safety
    /// Both ranges must stay valid until [`fate`](Self::fate) says that it has ended.
    pub(super) unsafe fn start(&self, copy: DeviceCopy) -> Result<Token> {
        let mut queue = lock(&self.0);
        queue.last_token += 1;
        let token = Token(queue.last_token);
        let plugin = queue.plugin.as_mut().map_err(|error| error.clone())?;
        // SAFETY: the caller's promise.
        unsafe { plugin.copy(&DeviceCopy { token, ..copy }) }.map(|()| token)
    }

    /// Asks the plugin which copies have ended, and says whether any has.
    pub(super) fn poll(&self) -> bool {
        let queue = &mut *lock(&self.0);
        let before = queue.ended.len();
        while let Ok(plugin) = &mut queue.plugin {
            match plugin.poll() {
                Ok(Some((token, outcome))) => drop(queue.ended.insert(token.0, outcome)),
                Ok(None) => break,
                Err(error) => queue.plugin = Err(error),
            }
        }
        queue.ended.len() > before
    }

    /// What the last poll said of a copy. Its end is told once.
    pub(super) fn fate(&self, token: Token) -> Fate {
        let mut queue = lock(&self.0);
        match (queue.ended.remove(&token.0), &queue.plugin) {
            (Some(outcome), _) => Fate::Ended(outcome),
            (None, Ok(_)) => Fate::Running,
            (None, Err(error)) => Fate::Lost(error.clone()),
        }
    }
}
