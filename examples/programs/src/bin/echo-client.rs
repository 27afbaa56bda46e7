//! `echo-client ADDRESS TEXT` prints what `echo-server` sends back, and the transport that it took.

use polyrail::{ClientOptions, Context, Worker};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, address, text] = &arguments[..] else {
        return Err("usage: echo-client ADDRESS TEXT".into());
    };
    let worker = Worker::shared(&Context::new()?)?;
    tokio::spawn(worker.drive_on_tokio()?);

    let server = worker.connect_to(address.parse()?, ClientOptions::default())?;
    server.send_stream(text.clone()).await?;
    let echo = server.receive_stream_exact(vec![0; text.len()]).await?;
    let transport = &server.lanes()?.lanes[0].transport;
    println!("{} (by {transport})", String::from_utf8(echo.buffer)?);
    server.close().await?;
    Ok(())
}
