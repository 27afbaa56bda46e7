//! Two workers, each on its own thread, exchange an address and a tagged message.

use polyrail::{Context, Result, Worker};

const GREETING: u64 = 1;

fn main() -> Result<()> {
    let context = Context::new()?;
    let worker = Worker::new(&context)?;
    // Between processes, pass `address.as_bytes()` by any means.
    let address = worker.address().clone();

    let sender = std::thread::spawn(move || {
        let worker = Worker::new(&context)?;
        worker
            .connect(&address)?
            .send_blocking(GREETING, b"hello, world")
    });

    let mut text = [0; 64];
    let received = worker.receive_blocking(GREETING, u64::MAX, &mut text)?;
    println!("{}", String::from_utf8_lossy(&text[..received.length]));
    sender.join().expect("the sender panicked")
}
