"""Measures the memory of a loader's processes over one epoch of five million strings. It needs psutil."""

import psutil

import tensorferry as ferry


def total_pss():
    return sum(each.memory_full_info().pss for each in [psutil.Process(), *psutil.Process().children()]) >> 20


def main():
    for container in (ferry.SharedList, list):
        names = container(f"images/train/class_{index % 1000:04}/{index:09}.jpeg" for index in range(5_000_000))
        loader = ferry.DataLoader(names, batch_size=1000, shuffle=True, num_workers=4)
        # Just before the end, where the sampler frees its indices and would hide any growth.
        first, last = (total_pss() for index, _ in enumerate(loader) if index in (0, len(loader) - 20))
        print(f"{container.__name__:<11}{first:>6} MiB at the first batch,{last:>6} near the last")
        del names, loader
        ferry.trim()


if __name__ == "__main__":
    main()
