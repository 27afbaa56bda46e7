//! `echo-server [ADDRESS]` sends each client's stream back to it. It uses no CPU while idle.

use polyrail::{Context, Endpoint, Result, Shared, Worker};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:0".into());
    let worker = Worker::shared(&Context::new()?)?;
    tokio::spawn(worker.drive_on_tokio()?);

    let listener = worker.listen(address.parse()?)?;
    println!("listening on {}", listener.address());
    loop {
        let client = worker.accept(listener.next().await?)?;
        tokio::spawn(echo(client));
    }
}

/// Ends with an error when the client closes or dies.
async fn echo(client: Endpoint<Shared>) -> Result<()> {
    loop {
        let mut done = client.receive_stream(vec![0; 4096]).await?;
        done.buffer.truncate(done.length);
        client.send_stream(done.buffer).await?;
    }
}
