//! Every operation of the public API, on each kind of transport.

#[macro_use]
mod rig;

mod active;
mod budget;
mod closing;
mod futures;
mod huge;
mod listeners;
mod matching;
mod one_sided;
mod peer;
mod processes;
mod streams;
mod tags;
mod threads;
mod wakeup;
