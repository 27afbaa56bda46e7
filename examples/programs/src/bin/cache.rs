//! A key-value cache whose values move by get.
//!
//! ```text
//! cache serve [ADDRESS] [LEASE-SECONDS]
//! cache set ADDRESS NAME < value        cache get ADDRESS NAME > value
//! cache hold ADDRESS NAME               cache stats ADDRESS
//! ```
//!
//! Each client has a stream for lines of text, which carry keys to memory and never the values. To
//! set, the server gets from the client's memory. To get, the client is lent the server's, which stays
//! valid even if the name is set again meanwhile. A lease ends when the client says so, dies, or has
//! had its time. `hold` takes a lease and never gives it back.

use polyrail::{ByteStream, Context, Memory, PackedKey, Permissions, Shared, Worker};
use std::io::{Read, Write};
use std::sync::{Arc, Mutex};
use std::{collections::HashMap, time::Duration};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const LONGEST_VALUE: usize = 256 << 20;
const LONGEST_LINE: u64 = 8 << 10;
/// How long a client waits for the server.
const PATIENCE: Duration = Duration::from_secs(60);

#[tokio::main]
async fn main() -> std::process::ExitCode {
    let words = Vec::from_iter(std::env::args().skip(1));
    let result = match Vec::from_iter(words.iter().map(String::as_str))[..] {
        ["serve"] => serve("127.0.0.1:0", "30").await,
        ["serve", address] => serve(address, "30").await,
        ["serve", address, lease] => serve(address, lease).await,
        ["stats", address] => ask("stats", address, "all").await,
        [verb @ ("set" | "get" | "hold"), address, name] => ask(verb, address, name).await,
        _ => Err("usage: cache serve [ADDRESS] | set|get|hold ADDRESS NAME | stats ADDRESS".into()),
    };
    let result = result.inspect_err(|error| eprintln!("cache: {error}"));
    u8::from(result.is_err()).into()
}

/// One end of a client's connection.
struct Line(BufReader<ByteStream<Shared>>);

impl Line {
    async fn say(&mut self, text: &str) -> Result {
        Ok(self.0.write_all(format!("{text}\n").as_bytes()).await?)
    }

    /// Gives `None` once the other end has closed.
    async fn hear(&mut self) -> Result<Option<String>> {
        let mut text = String::new();
        (&mut self.0)
            .take(LONGEST_LINE)
            .read_line(&mut text)
            .await?;
        match text.strip_suffix('\n') {
            None if !text.is_empty() => Err("a line is too long, or cut short".into()),
            line => Ok(line.map(str::to_owned)),
        }
    }

    /// Gets all of the memory that the other end has sent the key to.
    async fn fetch(&self, worker: &Worker<Shared>, key: &str) -> Result<Vec<u8>> {
        let key = worker.remote_key(&key.parse::<PackedKey>()?)?;
        if key.len() > LONGEST_VALUE {
            return Err(format!("a value has at most {LONGEST_VALUE} bytes").into());
        }
        let endpoint = self.0.get_ref().endpoint();
        Ok(endpoint.get(&key, 0, vec![0; key.len()]).await?.buffer)
    }
}

struct Server {
    worker: Worker<Shared>,
    values: Mutex<HashMap<String, Memory>>,
    lease_time: Duration,
    /// Each lease has a clone of this, so they are counted however they end.
    leases: Arc<()>,
}

async fn serve(address: &str, lease_seconds: &str) -> Result {
    let server = Arc::new(Server {
        worker: Worker::on_tokio()?,
        values: Mutex::default(),
        lease_time: Duration::try_from_secs_f64(lease_seconds.parse()?)?,
        leases: Arc::default(),
    });
    let listener = server.worker.bind(address)?;
    println!("listening on {}", listener.address());
    loop {
        let request = listener.next().await?;
        let (server, client) = (server.clone(), request.client_address());
        tokio::spawn(async move {
            if let Err(error) = server.attend(request).await {
                eprintln!("dropped {client}: {error}");
            }
        });
    }
}

impl Server {
    async fn attend(&self, request: polyrail::ConnectionRequest) -> Result {
        let mut line = Line(BufReader::new(self.worker.accept(request)?.into_stream()));
        while let Some(request) = line.hear().await? {
            let served = timeout(self.lease_time, self.answer(&mut line, &request)).await;
            served.map_err(|_| "its time is up")??;
        }
        Ok(())
    }

    async fn answer(&self, line: &mut Line, request: &str) -> Result {
        match Vec::from_iter(request.split(' '))[..] {
            ["set", name, key] => {
                let value = line.fetch(&self.worker, key).await?;
                let memory = self.worker.context().register(value, Permissions::READ)?;
                self.values.lock().unwrap().insert(name.into(), memory);
                line.say("ok stored").await
            }
            ["get", name] => {
                let found = self.values.lock().unwrap().get(name).cloned();
                let Some(memory) = found else {
                    return line.say(&format!("no value is named {name}")).await;
                };
                let _lease = self.leases.clone();
                line.say(&format!("ok {}", memory.key())).await?;
                line.hear().await.map(drop)
            }
            ["stats", _] => {
                let values = self.values.lock().unwrap().len();
                let leases = Arc::strong_count(&self.leases) - 1;
                line.say(&format!("ok {values} values, {leases} leases"))
                    .await
            }
            _ => line.say("a name is one word").await,
        }
    }
}

async fn ask(verb: &str, address: &str, name: &str) -> Result {
    if name.contains(char::is_whitespace) {
        return Err("a name is one word".into());
    }
    let context = Context::new()?;
    let mut value = Vec::new();
    if verb == "set" {
        std::io::stdin().read_to_end(&mut value)?;
    }
    let worker = Worker::on_tokio_with(&context)?;
    let server = timeout(PATIENCE, worker.dial(address)).await??;
    let mut line = Line(BufReader::new(server.into_stream()));
    let exchange = async {
        match verb {
            "set" => {
                let memory = context.register(value, Permissions::READ)?;
                println!(
                    "{}",
                    call(&mut line, &format!("set {name} {}", memory.key())).await?
                );
            }
            "stats" => println!("{}", call(&mut line, "stats all").await?),
            "get" => {
                let key = call(&mut line, &format!("get {name}")).await?;
                let value = line.fetch(&worker, &key).await?;
                line.say("done").await?;
                std::io::stdout().write_all(&value)?;
            }
            _ => {
                call(&mut line, &format!("get {name}")).await?;
                println!("holding");
                line.hear().await?;
                return Err("the server took its lease back".into());
            }
        }
        Ok(line.0.shutdown().await?)
    };
    timeout(PATIENCE, exchange).await?
}

/// Gives what follows the server's "ok".
async fn call(line: &mut Line, request: &str) -> Result<String> {
    line.say(request).await?;
    let answer = line.hear().await?.ok_or("the server hung up")?;
    Ok(answer.strip_prefix("ok ").ok_or(&*answer)?.to_owned())
}
