//! A Rust producer: publishes frames under the name given, until its input closes.
//! `examples/rust_to_python.py` starts it, and reads them.

use std::time::Duration;

use tensorferry::{Publisher, Result, Tensor, Value, Wait};

fn main() -> Result<()> {
    // Readers can then keep the last frame after this program has ended.
    tensorferry::keeper::run_as_process()?;
    let (name, wait) = (std::env::args().nth(1).unwrap_or("camera".into()), Wait::forever());
    let mut publisher = Publisher::new(&name, &wait)?;
    let input = std::thread::spawn(|| std::io::stdin().lines().count());
    for number in (0..).take_while(|_| !input.is_finished()) {
        let pixels = Tensor::from_vec(vec![number as u8; 480 * 640 * 3], &[480, 640, 3])?;
        publisher.update(&Value::dict([("number", Value::Int(number)), ("pixels", pixels.into())]), &wait)?;
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
