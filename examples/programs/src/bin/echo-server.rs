//! `echo-server [ADDRESS]` sends each client's stream back to it. It uses no CPU while idle.

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:0".into());
    let worker = polyrail::Worker::on_tokio()?;
    let listener = worker.bind(address)?;
    println!("listening on {}", listener.address());
    loop {
        let (mut reader, mut writer) = listener.accept().await?.into_stream().into_split();
        tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
    }
}
