//! A second process or thread that runs the same check, and a pipe to it.

use std::io::{Read, Write, pipe, stdin, stdout};
use std::process::{Child, Stdio};
use std::sync::mpsc::{Receiver, TryRecvError, channel};

const MARK: &str = "POLYRAIL_TEST_PARTNER";

pub struct Partner {
    first: bool,
    child: Option<Child>,
    output: Box<dyn Write + Send>,
    input: Receiver<Vec<u8>>,
}

impl Partner {
    /// In the first process, starts the second. In the second, finds the first.
    pub fn meet() -> Self {
        if std::env::var_os(MARK).is_some() {
            return Self::over(None, stdin(), stdout());
        }
        let [module, name] = [2, 3].map(|index| std::env::args().nth(index).unwrap());
        let mut command = crate::child(&module, &name);
        command
            .env(MARK, "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (input, output) = (child.stdout.take().unwrap(), child.stdin.take().unwrap());
        Self::over(Some(child), input, output)
    }

    /// The partners of two threads.
    pub fn in_threads() -> [Self; 2] {
        let (there, back) = (pipe().unwrap(), pipe().unwrap());
        let mut first = Self::over(None, back.0, there.1);
        first.first = true;
        [first, Self::over(None, there.0, back.1)]
    }

    fn over(
        child: Option<Child>,
        mut pipe: impl Read + Send + 'static,
        output: impl Write + Send + 'static,
    ) -> Self {
        let (sender, input) = channel();
        std::thread::spawn(move || {
            let mut length = [0; 4];
            while pipe.read_exact(&mut length).is_ok() {
                let mut message = vec![0; u32::from_le_bytes(length) as usize];
                pipe.read_exact(&mut message).unwrap();
                sender.send(message).unwrap();
            }
        });
        Self {
            first: child.is_some(),
            child,
            output: Box::new(output),
            input,
        }
    }

    pub fn is_first(&self) -> bool {
        self.first
    }

    pub fn tell(&mut self, message: &[u8]) {
        let framed = [&(message.len() as u32).to_le_bytes(), message].concat();
        self.output.write_all(&framed).unwrap();
        self.output.flush().unwrap();
    }

    /// Sends a message and gives the partner's, calling `meanwhile` until it comes.
    pub fn swap_while(&mut self, message: &[u8], mut meanwhile: impl FnMut()) -> Vec<u8> {
        self.tell(message);
        loop {
            match self.input.try_recv() {
                Ok(message) => return message,
                Err(TryRecvError::Empty) => meanwhile(),
                Err(TryRecvError::Disconnected) => panic!("the other process has ended"),
            }
            std::thread::yield_now();
        }
    }

    pub fn swap(&mut self, message: &[u8]) -> Vec<u8> {
        self.swap_while(message, || ())
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        let Some(child) = &mut self.child else { return };
        if std::thread::panicking() {
            let _ = child.kill();
        } else {
            let status = child.wait().unwrap();
            assert!(status.success(), "the second process failed: {status}");
        }
    }
}
