#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tensorferry::testing::open_envelope(bytes);
});
