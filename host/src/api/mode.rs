//! Whether a worker belongs to one thread or to many.

use super::core::Core;
use std::sync::{Arc, Mutex, PoisonError};
use std::{cell::RefCell, marker::PhantomData, rc::Rc};

/// A worker that stays on its thread, with all that is made from it, and takes no lock.
#[derive(Debug)]
pub enum Local {}

/// A worker that any thread may use, behind one lock.
#[derive(Debug)]
pub enum Shared {}

/// [`Local`] or [`Shared`].
pub trait Mode: Guarded {}
impl Mode for Local {}
impl Mode for Shared {}

/// A mode whose workers may keep the handler `F`: any for [`Local`], a `Send` one for [`Shared`].
pub trait Holds<F>: Mode + Vouches<F> {}
impl<F> Holds<F> for Local {}
impl<F: Send> Holds<F> for Shared {}

/// Seals [`Holds`].
pub trait Vouches<F> {}
impl<F> Vouches<F> for Local {}
impl<F: Send> Vouches<F> for Shared {}

pub trait Guarded: Sized + 'static {
    type Cell: Clone;
    const THREADS: bool;
    fn wrap(core: Core<Self>) -> Self::Cell
    where
        Self: Mode;
    fn enter<R>(cell: &Self::Cell, run: impl FnOnce(&mut Core<Self>) -> R) -> R
    where
        Self: Mode;
}

impl Guarded for Local {
    type Cell = Rc<RefCell<Core<Self>>>;
    const THREADS: bool = false;

    fn wrap(core: Core<Self>) -> Self::Cell {
        Rc::new(RefCell::new(core))
    }

    #[inline(always)]
    fn enter<R>(cell: &Self::Cell, run: impl FnOnce(&mut Core<Self>) -> R) -> R {
        run(&mut cell.borrow_mut())
    }
}

impl Guarded for Shared {
    type Cell = Arc<Mutex<Core<Self>>>;
    const THREADS: bool = true;

    fn wrap(mut core: Core<Self>) -> Self::Cell {
        core.engine.defer_pauses();
        Arc::new(Mutex::new(core))
    }

    #[inline(always)]
    fn enter<R>(cell: &Self::Cell, run: impl FnOnce(&mut Core<Self>) -> R) -> R {
        let mut core = cell.lock().unwrap_or_else(PoisonError::into_inner);
        let (result, pause) = (run(&mut core), core.engine.due_pause());
        drop(core);
        pause.into_iter().for_each(crate::raw::Pause::take);
        result
    }
}

/// A user's closure, kept by a worker of mode `M`.
pub(super) struct Handler<T, M>(Box<dyn FnMut(T)>, PhantomData<M>);

// SAFETY: for this mode, both ways to make one take only `Send` closures.
unsafe impl<T> Send for Handler<T, Shared> {}

impl<T, M> Handler<T, M> {
    pub fn new<F: FnMut(T) + 'static>(handler: F) -> Self
    where
        M: Holds<F>,
    {
        Self(Box::new(handler), PhantomData)
    }

    pub fn once<F: FnOnce(T) + 'static>(handler: F) -> Self
    where
        M: Holds<F>,
    {
        let mut handler = Some(handler);
        Self(
            Box::new(move |value| {
                if let Some(handler) = handler.take() {
                    handler(value)
                }
            }),
            PhantomData,
        )
    }

    pub fn call(&mut self, value: T) {
        self.0(value);
    }
}
