"""A script that does random things to the files in its working directory, and prints what came of each."""

import errno
import os
import random
import shutil
import stat
import sys


def write(path, mode):
    with open(path, mode) as file:
        file.write(str(random.randrange(100)))


def read(path):
    with open(path) as file:
        return file.read()


def describe(status):
    return (status.st_size, status.st_mode) if stat.S_ISREG(status.st_mode) else stat.S_IFMT(status.st_mode)


def from_inside(path):
    os.chdir(path)
    try:
        write("a", "a")
        return os.path.relpath(os.getcwd(), TOP), sorted(os.listdir())
    finally:
        os.chdir(TOP)


def through_descriptor(path):
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.mkdir("b", dir_fd=folder)
        return sorted(os.listdir(folder))
    finally:
        os.close(folder)


def any_path():
    return "/".join(random.choices("abc", k=random.choice([1, 1, 2, 2, 2, 3])))


OPERATIONS = [
    lambda path: write(path, random.choice(["w", "a", "x", "r+"])),
    lambda path: os.rename(path, any_path()),
    lambda path: os.symlink(any_path(), path),
    lambda path: os.truncate(path, 1),
    lambda path: os.path.isfile(path) and os.chmod(path, 0o700),
    lambda path: describe(os.stat(path)),
    lambda path: describe(os.lstat(path)),
    lambda path: sorted((entry.name, entry.is_dir(), entry.is_symlink()) for entry in os.scandir(path)),
    lambda path: random.random() < 0.3 and shutil.rmtree(path),
    *(os.mkdir, os.makedirs, os.rmdir, os.unlink, os.readlink, read, from_inside, through_descriptor),
]

TOP = os.getcwd()

for case in sorted(os.listdir()):
    random.seed(sys.argv[1] + case)
    os.chdir(case)
    TOP = os.getcwd()
    for _ in range(int(sys.argv[2])):
        operation, path = random.choice(OPERATIONS), any_path()
        try:
            outcome = operation(path)
        except OSError as error:
            outcome = errno.errorcode.get(error.errno)
        print(case, OPERATIONS.index(operation), path, outcome)
    print(sorted((folder, sorted(names)) for folder, _, names in os.walk(".")))
    os.chdir("..")
