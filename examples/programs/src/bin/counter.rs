//! Four workers add to one word in another's memory.

use polyrail::{Address, Atomic, AtomicOp, Context, Permissions, Result, Worker};
use std::time::Duration;

fn main() -> Result<()> {
    let context = Context::new()?;
    let owner = Worker::new(&context)?;
    let counter = context.allocate(8, Permissions::READ_WRITE)?;

    let adders = [(); 4].map(|()| {
        let (address, key) = (owner.address().clone(), counter.packed_key());
        std::thread::spawn(move || add(&address, &key, 1000))
    });
    // Shared memory needs no call by the owner, but other transports do.
    while !adders.iter().all(|adder| adder.is_finished()) {
        owner.wait(Some(Duration::from_millis(10)));
    }
    for adder in adders {
        adder.join().expect("an adder panicked")?;
    }
    println!("the counter is {}", counter.load(0)?);
    Ok(())
}

fn add(owner: &Address, packed_key: &[u8], times: usize) -> Result<()> {
    let worker = Worker::new(&Context::new()?)?;
    let (endpoint, key) = (worker.connect(owner)?, worker.remote_key(packed_key)?);
    for _ in 0..times {
        endpoint
            .atomic(&key, 0, Atomic::u64(AtomicOp::Add, 1))
            .wait()?;
    }
    endpoint.flush().wait()?;
    Ok(())
}
