//! `echo-client ADDRESS TEXT` prints what `echo-server` sends back, and the transport that it took.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, address, text] = &arguments[..] else {
        return Err("usage: echo-client ADDRESS TEXT".into());
    };
    let worker = polyrail::Worker::on_tokio()?;
    let mut server = worker.dial(address).await?.into_stream();
    let transport = server.endpoint().lanes()?.lanes.remove(0).transport;
    server.write_all(text.as_bytes()).await?;
    server.shutdown().await?;
    let mut echo = String::new();
    server.read_to_string(&mut echo).await?;
    println!("{echo} (by {transport})");
    Ok(())
}
