//! Every operation of the public API, on each kind of transport.

#[macro_use]
mod rig;

mod active;
mod answers;
mod broken;
mod budget;
mod closing;
mod dropping;
mod futures;
mod huge;
mod life;
mod listeners;
mod matching;
mod one_sided;
mod peer;
mod pieces;
mod processes;
mod services;
mod streams;
mod tags;
mod threads;
mod unattended;
mod wakeup;
